"""The one save that may be running in the background. Its error reaches its Future, the next save, or the exit."""

import atexit
import datetime
import logging
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch
import torch.distributed as dist

from fp8bridge._torch.dtensor import private_store
from fp8bridge.errors import Error
from fp8bridge.parallel.agreement import Channel

_SLOWEST_WRITE = datetime.timedelta(hours=1)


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


class PrivateChannel(Channel):
    """A gloo group for a background thread. torch does not know of it, so `destroy_process_group` leaves it working."""

    def __init__(self, rank: int, ranks: list[int], token: str) -> None:
        """The coordinator comes first in `ranks`."""
        self.rank, self.ranks = rank, ranks
        self.group: Any = None
        if len(ranks) > 1:
            store = private_store(f"fp8bridge/{token}")
            self.group = dist.ProcessGroupGloo(store, ranks.index(rank), len(ranks), _SLOWEST_WRITE)

    def gather(self, value: Any) -> dict[int, Any] | None:
        if self.rank != self.ranks[0]:
            self._send(value, 0)
            return None
        return {rank: self._receive(peer) if peer else value for peer, rank in enumerate(self.ranks)}

    def broadcast(self, value: Any) -> Any:
        if self.rank != self.ranks[0]:
            return self._receive(0)
        for peer in range(1, len(self.ranks)):
            self._send(value, peer)
        return value

    def _send(self, value: Any, peer: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for part in (torch.tensor([len(data)], device="cpu"), data):
            self.group.send([part], peer, 0).wait()

    def _receive(self, peer: int) -> Any:
        self.group.recv([size := torch.tensor([0], device="cpu")], peer, 0).wait()
        self.group.recv([data := torch.empty(int(size), dtype=torch.uint8, device="cpu")], peer, 0).wait()
        return pickle.loads(data.numpy().tobytes())
