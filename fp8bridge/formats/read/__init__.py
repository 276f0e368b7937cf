"""Reading a published model's files into a model."""
