"""All that knows how earlier releases stored things. `tests/data` holds what they wrote."""
