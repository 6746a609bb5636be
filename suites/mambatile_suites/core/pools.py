"""What the operators that write into a pool of states share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core import storage
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import Function
from mambatile_suites.core.inputs import Draws, Inputs

STATES = {"statebf16": torch.bfloat16, "statefp16": torch.float16}  # by option


def state_dtype(case: NamedCase) -> torch.dtype:
    return next((dtype for word, dtype in STATES.items() if word in case.options), torch.float32)


def index_dtype(case: NamedCase) -> torch.dtype:
    return torch.int64 if "int64" in case.options else torch.int32


def chosen_slots(case: NamedCase, draws: Draws, rows: int, slots: int) -> Tensor:
    """Return a different slot for each row. With the option `pool`, every third row is padding."""
    chosen = draws.uniform("slots", slots).argsort()[:rows]
    if "pool" in case.options:
        chosen[1::3] = -1
    return chosen


def returning(*written: str) -> Callable[[Function, Inputs], tuple[Any, ...]]:
    """Return an `Operator.call` whose result is the output and then these arguments, or None for one that is absent."""
    return lambda function, inputs: (function(**inputs), *map(inputs.get, written))


def bytes_moved(inputs: Inputs, pool: str, slots: int) -> int:
    """Return the bytes of a call that moves so many slots, its other inputs, and an output of x's size."""
    read = [each for name, each in inputs.items() if name not in (pool, "draft_states", "out")]
    return int(storage.distinct_bytes(read) + inputs["x"].nbytes + slots * inputs[pool][0].nbytes)


def padding_is_zero(padding_of: Callable[[Inputs], Tensor | None]) -> Callable[[Inputs, Any], str | None]:
    """Return the convention that the output is zero where a mask over its first axis is true."""

    def convention(inputs: Inputs, result: Any) -> str | None:
        padding = padding_of(inputs)
        count = 0 if padding is None else int((result[0][padding] != 0).sum())
        return f"The output of padding rows is not zero, in {count} elements." if count else None

    return convention


def negative(name: str) -> Callable[[Inputs], Tensor | None]:
    return lambda inputs: inputs[name] < 0 if name in inputs else None


def stray_write(
    name: str, after: Tensor, before: Tensor, places: Iterable[tuple[int, ...]], axes: int = 1
) -> str | None:
    """Return a fault if a state has changed whose index, along so many axes, is not among these."""
    changed = (storage.bits(after) != storage.bits(before)).flatten(axes).any(-1)
    if named := list(places):
        changed[tuple(zip(*named, strict=True))] = False
    if not changed.any():
        return None
    return f"It changed slot {', '.join(map(str, changed.nonzero()[0].tolist()))} of {name}, which no row names."


def out_is_written(y: Tensor, out: Tensor | None) -> str | None:
    return None if out is None or storage.same_bits(y, out) else "The output is not in `out`."
