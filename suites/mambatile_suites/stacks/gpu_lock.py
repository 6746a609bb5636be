"""`--wait-for-gpu`: jobs that share a GPU take turns on it."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mambatile_suites.stacks.environment import say


def lock_file() -> Path:
    """One for each GPU, as CUDA_VISIBLE_DEVICES spells it: a job uses the first that it sees."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    return Path(tempfile.gettempdir(), f"mambatile-gpu-{re.sub(r'[^A-Za-z0-9-]', '_', gpu)}.lock")


@contextmanager
def gpu_turn() -> Iterator[None]:
    """The system drops the lock with its process, so a job that is killed leaves nothing to clear away."""
    from filelock import FileLock, Timeout  # comes with virtualenv

    lock = FileLock(lock_file())
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for the job that holds {lock.lock_file}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
