"""`convert`: from one set of files to another, a tensor at a time."""
