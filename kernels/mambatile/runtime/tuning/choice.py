"""Which configuration an ordinary call runs: a tuning record's, or none, which means the policy's."""

import functools
import os
import sys
import warnings
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from mambatile.runtime.launch import Gpu
from mambatile.runtime.scoped import setting
from mambatile.runtime.tuning import records
from mambatile.runtime.tuning.space import Candidates, Configuration

MODES = ("", "off", "on", "force")
REACH = 2  # a record also serves lengths up to this many times shorter or longer

_searched: set[tuple[Candidates, str, int, Gpu, Path]] = set()
_policies_only = ContextVar("policies_only", default=False)


def policies_only() -> AbstractContextManager[None]:
    """As with MAMBATILE_TUNE=off, on this thread."""
    return setting(_policies_only, True)


def recorded(space: Candidates, shape: Any, gpu: Gpu, folder: Path) -> records.Record | None:
    record = records.nearest([folder], space, shape, gpu)
    return record if record and record.length / REACH <= shape.length <= record.length * REACH else None


def tuned_configuration(space: Candidates, shape: Any, gpu: Gpu, device: torch.device) -> Configuration | None:
    """Follows MAMBATILE_TUNE. Unset: read records. off: do not. on: search if there is none. force: search anew."""
    mode = os.environ.get("MAMBATILE_TUNE", "")
    if mode not in MODES:
        raise ValueError(f"MAMBATILE_TUNE is {mode!r}; it must be off, on or force, or unset.")
    if mode == "off" or _policies_only.get():
        return None
    place = os.environ.get("MAMBATILE_CACHE_DIR")
    record = _remembered(space, shape, gpu, place)
    if (mode == "force" or (mode == "on" and not record)) and _search_once(space, shape, gpu, device):
        record = _remembered(space, shape, gpu, place)
    return record.configuration if record else None


def forget() -> None:
    """Read the records again: a process keeps what it found for a shape."""
    _remembered.cache_clear()


@functools.lru_cache(maxsize=4096)
def _remembered(space: Candidates, shape: Any, gpu: Gpu, place: str | None) -> records.Record | None:
    """`place` is only part of the cache's key: it is much cheaper to get than the folder that it stands for."""
    return recorded(space, shape, gpu, records.cache_folder())


def _search_once(space: Candidates, shape: Any, gpu: Gpu, device: torch.device) -> bool:
    folder = records.cache_folder()
    attempt = (space, space.kind(shape), shape.length.bit_length(), gpu, folder)
    if attempt in _searched or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return False
    _searched.add(attempt)
    print(f"mambatile: tuning {space.kind(shape)} at length {shape.length} (MAMBATILE_TUNE)", file=sys.stderr)
    from mambatile.runtime.tuning.search import Search, Study, default_workers  # which no other call needs

    study = Study(space.searchable(), [shape])
    try:
        Search(device, gpu, folder, default_workers(device)).run([study])
        failure = None if study.winners else study.rejected[0][1]
    except OSError as error:
        failure = str(error)
    if failure:
        warnings.warn(f"Tuning failed, so the built-in policy stays: {failure}", stacklevel=2)
    forget()
    return True
