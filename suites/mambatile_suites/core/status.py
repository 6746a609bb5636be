"""The exit statuses that every command shares."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum


class Status(IntEnum):
    PASSED = 0
    FAILED = 1  # wrong or slower
    CANNOT_JUDGE = 2  # bad input or set-up
    NOISY = 3  # try again


class CannotJudgeError(Exception):
    """Bad input or set-up. The command prints the message alone and exits with status 2."""


def worst(statuses: Iterable[Status]) -> Status:
    """A proven failure outranks what could not be judged, which outranks noise."""
    order = [Status.PASSED, Status.NOISY, Status.CANNOT_JUDGE, Status.FAILED]
    return max(statuses, key=order.index, default=Status.PASSED)


@contextmanager
def terminable() -> Iterator[None]:
    """Count SIGTERM, which is how CI cancels a job, as Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
