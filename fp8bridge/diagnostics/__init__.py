"""`report` and `compare`."""
