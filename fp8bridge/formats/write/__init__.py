"""Writing a model as serving engines read it."""
