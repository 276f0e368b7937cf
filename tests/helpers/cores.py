"""Where two test processes share two cores, each keeps to one, with its ranks, which then wake each other sooner."""

import fcntl
import os
import tempfile
from pathlib import Path


def keep_to_a_free_one():
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    for core in cores if len(cores) == 2 else ():
        lock = os.open(Path(tempfile.gettempdir(), f"fp8bridge_core_{os.getuid()}_{core}"), os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # until this process ends
        except BlockingIOError:
            continue
        os.sched_setaffinity(0, {core})
        return
