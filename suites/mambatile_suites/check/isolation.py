"""Examining cases in a worker process, so that a crash, a hang or a sticky error costs only its own case."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field

from mambatile.runtime.workers import Ending, Worker, WorkerError
from mambatile_suites.check.examine import Depth, Examination, Outcome
from mambatile_suites.check.plan import Visit
from mambatile_suites.check.subject import Subject, examine, survives_triton

BLIND_RESTARTS = 3  # before any case has passed; a function that always raises is not worth a process each time


@dataclass
class Session:
    """One worker, and what its present process has run."""

    worker: Worker
    stopped: threading.Event = field(default_factory=threading.Event)  # by an interruption, which kills the worker
    history: list[tuple[Subject, Visit]] = field(default_factory=list)
    _sound: tuple[Subject, Visit] | None = None  # the latest that passed in any process
    _blind_restarts: int = 0

    def examine(self, subject: Subject, visit: Visit, timeout: float) -> Examination:
        self.history.append((subject, visit))
        found = self._call(subject, visit, timeout)
        if found.raised and self._is_spoiled(found, timeout):
            self.restart()
        elif not found.fault and not found.unsupported and not visit.memory:
            self._sound = (subject, Visit(visit.case, Depth.ONE_CALL))
        if found.outcome is Outcome.CRASHED and visit.with_triton and self._triton_crashes(visit, timeout):
            alone = self.examine(subject, visit._replace(with_triton=False), timeout)
            return alone._replace(triton_error="it crashed its process")
        return found

    def restart(self) -> None:
        self.worker.renew()
        self.history = []

    def _call(self, subject: Subject, visit: Visit, timeout: float) -> Examination:
        start = time.monotonic()
        self._unless_stopped()
        try:
            found = self.worker.call(examine, subject, visit.case, visit.depth, visit.with_triton, timeout=timeout)
        except WorkerError as error:
            self._unless_stopped()
            self.restart()
            if error.ending is Ending.TIMEOUT:
                late = f"It gave no answer within {timeout:.0f} s. If it is only slow, raise --timeout."
                return Examination(Outcome.TIMEOUT, late)
            if error.ending is Ending.RAISED:
                return Examination(Outcome.NOT_JUDGED, f"{visit.case.name} could not be judged: {error.reason}")
            if error.ending is Ending.KILLED:
                killed = f"Its process was killed on {visit.case.name}, as when the host's memory runs out"
                return Examination(Outcome.NOT_JUDGED, killed)
            lines = [f"It failed: {error.reason}", *error.log.strip().splitlines()[-2:]]
            return Examination(Outcome.CRASHED, "\n".join(lines))
        return found._replace(seconds=time.monotonic() - start)

    def _triton_crashes(self, visit: Visit, timeout: float) -> bool:
        """Whether it does so by itself. Repeating the case without it would pass a kernel that seldom crashes."""
        self.restart()
        self._unless_stopped()
        try:
            return not self.worker.call(survives_triton, visit.case, timeout=timeout)
        except WorkerError as error:
            self._unless_stopped()
            return error.ending is Ending.CRASHED
        finally:
            self.restart()

    def _unless_stopped(self) -> None:
        if self.stopped.is_set():
            raise CancelledError

    def _is_spoiled(self, found: Examination, timeout: float) -> bool:
        """Return whether the worker must restart: always after a CUDA error, else if a known-good case now fails."""
        if found.spoiled:
            return True
        if self._sound:
            return bool(self._call(*self._sound, timeout).fault)
        self._blind_restarts += 1
        return self._blind_restarts <= BLIND_RESTARTS


class Memory:
    """Lets large cases take turns on the GPU."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        size = min(size, self.size)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()
