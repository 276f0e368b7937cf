"""Runs in each Python that a test starts, where collecting garbage would take a quarter of a script's time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
