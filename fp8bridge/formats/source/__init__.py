"""What a model was loaded from, and carrying the rest of that source into what is written."""
