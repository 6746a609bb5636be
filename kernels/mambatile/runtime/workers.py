"""Running calls in other processes, so that a crash or a hang costs one call and not the whole job.

`multiprocessing` does not fit: it imports the caller's main script again, and its pools neither time out
one call nor survive a dead worker.
"""

import contextlib
import enum
import importlib
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import IO, Any, Self, TypeVar, cast

Item = TypeVar("Item")
Result = TypeVar("Result")
LOG_TAIL = 8000  # bytes
DEATH = 0  # in place of a call's number
EXIT_SECONDS = 30.0


class Ending(enum.Enum):
    RAISED = enum.auto()
    CRASHED = enum.auto()
    KILLED = enum.auto()  # by the system, as when the host's memory runs out
    TIMEOUT = enum.auto()


class WorkerError(Exception):
    """A call raised, lost its process or ran out of time. `log` is what it printed."""

    def __init__(self, reason: str, log: str, ending: Ending = Ending.RAISED, exception: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.log, self.ending = reason, log, ending
        self.exception = exception  # the name of the class that was raised


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """One process, started on the first call and again after each death.

    With `preload`, on Linux, that module is imported once and each process is a fork, so a death costs no import.
    Importing it must not start CUDA.
    """

    def __init__(self, preload: str | None = None) -> None:
        self._preload, self._calls = preload if sys.platform == "linux" else None, 0
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed with the worker

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        """Run an importable function on picklable arguments."""
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        self._log.truncate(0)
        late = threading.Event()

        def give_up() -> None:
            late.set()
            _kill(process)

        alarm = threading.Timer(timeout, give_up)
        alarm.start()
        try:
            self._calls += 1
            pickle.dump((self._calls, pickle.dumps((function, arguments))), process.stdin)
            process.stdin.flush()
            number = -1
            while number not in (self._calls, DEATH):  # if a fork died while idle, the last call's answer comes late
                number, error, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            if late.is_set():
                raise WorkerError(f"no answer within {timeout:g} s", self._printed(), Ending.TIMEOUT) from None
            raise self._death(process.returncode) from None
        finally:
            alarm.cancel()
        if number == DEATH:
            raise self._death(result)
        if error:
            raise WorkerError(f"{error}: {result}".strip(), self._printed(), exception=error)
        return cast("Result", result)

    def renew(self) -> None:
        """Let the next call find a fresh process."""
        if not self._preload:
            self.stop()
        elif self._process:
            with contextlib.suppress(WorkerError):
                self.call(os._exit, 0, timeout=EXIT_SECONDS)

    def stop(self) -> None:
        """End the process and its children. The next call starts a fresh one."""
        process, self._process = self._process, None
        if process:
            _kill(process)
            with contextlib.suppress(OSError), process:  # closes the pipes and waits
                pass
            process.wait()

    def abort(self) -> None:
        """From another thread: make the call that is under way fail at once."""
        if process := self._process:
            _kill(process)

    def close(self) -> None:
        self.stop()
        self._log.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve({self._preload!r})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # so that a hung compiler dies with its worker
        )

    def _death(self, returncode: int) -> WorkerError:
        ending = Ending.KILLED if sys.platform != "win32" and returncode == -signal.SIGKILL else Ending.CRASHED
        return WorkerError(f"crashed ({_cause(returncode)})", self._printed(), ending)

    def _printed(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL))
        return self._log.read().decode(errors="replace")


class Pool:
    """Workers that stay alive across several `map` calls, until the `with` block ends."""

    def __init__(self, size: int, preload: str | None = None) -> None:
        self._workers = [Worker(preload) for _ in range(size)]
        self._threads = ThreadPoolExecutor(size)
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.abort()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def warm_up(self, function: Callable[[], object], timeout: float) -> None:
        """Start every worker on this function, as `start` does."""
        self.start([lambda worker: worker.call(function, timeout=timeout)] * len(self._workers))

    def start(self, tasks: Iterable[Callable[[Worker], object]]) -> None:
        """Queue the tasks, and return at once. What goes wrong is left for a later call to meet."""
        for task in tasks:
            self._threads.submit(self._attempt, lambda worker, task: task(worker), task)

    def map(
        self, job: Callable[[Worker, Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result | WorkerError]]:
        """Run `job(worker, item)` in this process for each item, and yield the outcomes as they come."""
        for future in as_completed([self._threads.submit(self._attempt, job, item) for item in items]):
            yield future.result()

    def _attempt(self, job: Callable[[Worker, Item], Result], item: Item) -> tuple[Item, Result | WorkerError]:
        worker = self._idle.get()
        try:
            return item, job(worker, item)
        except WorkerError as error:
            return item, error
        finally:
            self._idle.put(worker)


def serve(preload: str | None) -> None:
    """The worker's side: answer calls until the parent goes away."""
    answers: IO[bytes] = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a call prints goes to the log, not into the answers
    if preload:
        importlib.import_module(preload)
        _fork_after_each_death(answers)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        number, request = pickle.load(sys.stdin.buffer)
        try:
            function, arguments = pickle.loads(request)
            answer = pickle.dumps((number, None, function(*arguments)))
        except Exception as error:
            traceback.print_exc()
            answer = pickle.dumps((number, type(error).__name__, str(error)))
        sys.stdout.flush()
        sys.stderr.flush()
        answers.write(answer)
        answers.flush()


def _fork_after_each_death(answers: IO[bytes]) -> None:
    """Returns only in the forks."""
    requests = select.poll()
    requests.register(0, select.POLLIN)
    while requests.poll()[0][1] & select.POLLIN:  # anything else means that the parent has gone
        if not (fork := os.fork()):
            return
        returncode = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        with contextlib.suppress(BrokenPipeError):
            answers.write(pickle.dumps((DEATH, None, returncode)))
            answers.flush()
    os._exit(0)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def _cause(returncode: int) -> str:
    return signal.strsignal(-returncode) or "a signal" if returncode < 0 else f"exit status {returncode}"
