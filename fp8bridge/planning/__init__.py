"""Deciding what becomes of each layer, on all ranks alike, and then carrying that out."""
