"""Tuning records: one small JSON file for each implementation, shape and GPU.

A file is only ever replaced whole, so concurrent processes need no lock.
"""

import contextlib
import hashlib
import json
import math
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mambatile.runtime.atomic import write_text
from mambatile.runtime.cache import cache_root
from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning.space import Candidates, Configuration

FORMAT = 1
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)  # what reading a bad file raises


class DamagedRecordWarning(UserWarning):
    """A tuning record could not be used, and was ignored."""


@dataclass(frozen=True)
class Record:
    length: int
    configuration: Configuration
    seconds: float
    policy_seconds: float | None  # None for an implementation without a policy


def cache_folder() -> Path:
    return cache_root() / "tuning"


def key_of(space: Candidates, shape: Any, gpu: Gpu) -> dict[str, Any]:
    """All that a record depends on besides the length."""
    return {
        "implementation": space.name,
        "shape": space.kind(shape),
        "gpu": asdict(gpu),
        "compilers": space.compilers(),
        "source": _digest([path.read_text(encoding="utf-8") for path in space.sources()]),
        "candidates": _digest(space.families(shape, gpu)),
    }


def write(folder: Path, key: dict[str, Any], record: Record) -> None:
    content = {"format": FORMAT, "key": key, **asdict(record)}
    write_text(folder / f"{_stem(key)}-l{record.length}.json", json.dumps(content, indent=1) + "\n")


def nearest(folders: Iterable[Path], space: Candidates, shape: Any, gpu: Gpu) -> Record | None:
    """The matching record whose length is the nearest by ratio. Earlier folders win a tie."""
    if not (paths := _paths(folders, space, shape)):
        return None
    key = key_of(space, shape, gpu)
    records = []
    for path in (path for path in paths if path.name.startswith(_stem(key))):
        try:
            records.append(_read(path, key, space, shape, gpu))
        except DAMAGE as error:
            message = f"Ignoring the tuning record {path} ({error!r}). Delete it, or run: mambatile tune"
            warnings.warn(message, DamagedRecordWarning, stacklevel=2)
    return min(records, key=partial(distance, shape), default=None)


def of_other_compilers(folders: Iterable[Path], space: Candidates, shape: Any, gpu: Gpu) -> dict[str, Record]:
    """Return the nearest record of each other set of compilers, by their versions. It is only a hint for these."""
    key, found = key_of(space, shape, gpu), dict[str, Record]()
    for path in _paths(folders, space, shape):
        # A damaged one is reported to those who have its compilers.
        with contextlib.suppress(*DAMAGE):
            compilers = json.loads(path.read_text(encoding="utf-8-sig"))["key"]["compilers"]
            if compilers != key["compilers"]:
                record = _read(path, key | {"compilers": compilers}, space, shape, gpu)
                versions = ", ".join(f"{name} {version}" for name, version in compilers.items())
                found[versions] = min(found.get(versions, record), record, key=partial(distance, shape))
    return found


def distance(shape: Any, record: Record) -> float:
    return abs(math.log(record.length / shape.length))


def _paths(folders: Iterable[Path], space: Candidates, shape: Any) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.glob(f"{space.name}-{space.kind(shape)}-*.json"))]


def _read(path: Path, key: dict[str, Any], space: Candidates, shape: Any, gpu: Gpu) -> Record:
    content = json.loads(path.read_text(encoding="utf-8-sig"))
    if content["format"] != FORMAT:
        raise ValueError(f"it has format {content['format']}, and this release reads {FORMAT}")
    record = Record(content["length"], content["configuration"], content["seconds"], content["policy_seconds"])
    if content["key"] != key or type(record.length) is not int or record.length < 1:
        raise ValueError("its key does not match its name")

    def among(options: list[Any], value: Any) -> bool:  # compared as text, because 64.0 == 64 and 1 == True
        return _digest(value) in map(_digest, options)

    chosen = record.configuration
    if not among([space.policy(shape._replace(length=record.length), gpu) or {"": {}}], chosen) and not any(
        chosen.keys() == family.keys() and all(among(family[kernel], chosen[kernel]) for kernel in family)
        for family in space.families(shape, gpu)
    ):
        raise ValueError("its configuration is not one of the candidates")
    return record


def _stem(key: dict[str, Any]) -> str:
    return f"{key['implementation']}-{key['shape']}-{_digest(key)}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
