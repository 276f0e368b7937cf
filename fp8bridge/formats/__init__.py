"""Files that other programs read and write: float folders, and the FP8 formats of serving engines."""
