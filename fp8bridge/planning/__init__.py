"""Everything that `prepare` decides or refuses, before it changes anything."""
