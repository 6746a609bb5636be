"""The process that does the timing. It has the GPU to itself, and its death costs one case at most."""

import contextlib
import os
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Self, TypeVar

from mambatile.runtime.workers import Worker, WorkerError

Result = TypeVar("Result")
START_SECONDS = 600.0


class Timer:
    """Starts at once, so that it imports torch while its parent does. It touches no GPU before its first call."""

    def __init__(self) -> None:
        self._worker = Worker()
        self._starting = threading.Thread(target=self._start, daemon=True)
        self._starting.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._starting.is_alive():
            self._worker.abort()
            self._starting.join(0.05)
        self._worker.close()

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float = START_SECONDS) -> Result:
        """Raises WorkerError if the call raises, crashes or hangs."""
        self._starting.join()
        result: Result = self._worker.call(_without_tuning, function, *arguments, timeout=timeout)
        return result

    def restart(self) -> None:
        """The next call gets a new process."""
        self._starting.join()
        self._worker.stop()

    def _start(self) -> None:
        with contextlib.suppress(WorkerError):  # the first call meets the same fault, and reports it
            self._worker.call(_import_ahead, timeout=START_SECONDS)


def _import_ahead() -> None:
    import_module("mambatile_suites.bench.measure")
    with contextlib.suppress(ImportError):  # not every platform has cuTile
        import_module("cuda.tile")


def _without_tuning(function: Callable[..., Result], *arguments: Any) -> Result:
    """Entries carry their configurations, and a user's function that calls ours gets the policy."""
    os.environ["MAMBATILE_TUNE"] = "off"
    return function(*arguments)
