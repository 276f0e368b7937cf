"""The one save that may be running in the background. Its error reaches its Future, the next save, or the exit."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait

from fp8bridge.errors import Error


class _Saving(Future[None]):
    was_asked = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_asked = True
        return error


_latest: list[_Saving] = []


def start(work: Callable[[], None]) -> Future[None]:
    def run() -> None:
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the copy of the state
            future.set_exception(error)
        else:
            future.set_result(None)

    future = _Saving()
    future.set_running_or_notify_cancel()  # one rank cannot cancel what the others go on with
    _latest[:] = [future]
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    threading.Thread(target=run, name="fp8bridge.save", daemon=False).start()
    return future


def finish() -> None:
    wait(_latest)


def raise_unseen_error() -> None:
    if (error := _unseen_error()) is not None:
        raise Error(f"The last save with wait=False failed, so this one was not begun. Save again. {error}") from error


def _unseen_error() -> BaseException | None:
    finish()
    return None if not _latest or _latest[0].was_asked else _latest[0].exception()


def _at_exit() -> None:
    """An exception here would leave the exit status at 0, and a scheduler would take the run for saved."""
    if (error := _unseen_error()) is not None:
        print("fp8bridge: the last save with wait=False failed.", file=sys.stderr)
        traceback.print_exception(error)
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_latest.clear)  # a child has no such thread to wait for
