"""Runs a script in a process that has imported torch and nothing else. It forks, to spare each script that import."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


def run(script, **environment):
    """Returns what `subprocess.run` would of `python -c script`."""
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([script, environment, folder]), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        return subprocess.CompletedProcess(script, status, *(Path(folder, name).read_text() for name in "12"))


@functools.cache
def _server():
    return subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _run_here(script, environment, folder):
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT), stream)
    try:
        exec(script, {"__name__": "__main__"})
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _serve():
    import gc

    import torch  # noqa: F401

    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = _run_here(*json.loads(line))
            sys.stdout.flush()
            os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
