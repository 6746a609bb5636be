"""Launches on tensors with a stride past cuTile's 32 bits, such as the batch stride of a very long sequence."""

import inspect
from functools import cache
from types import FunctionType
from typing import Any

from torch import Tensor

from mambatile.runtime.cutile_internals import kernel_function

STRIDE_LIMIT = 2**31


def is_wide(argument: object) -> bool:
    return isinstance(argument, Tensor) and max(argument.stride(), default=0) >= STRIDE_LIMIT


def narrowed(argument: Any) -> Any:
    """Return the same view without such strides on the axes of size 1, which never use theirs."""
    if not is_wide(argument):
        return argument
    strides = argument.stride()
    spare = max([1, *(stride for stride in strides if stride < STRIDE_LIMIT)])  # as aligned as the others
    axes = zip(argument.shape, strides, strict=True)
    return argument.as_strided(argument.shape, [spare if n == 1 and s >= STRIDE_LIMIT else s for n, s in axes])


@cache
def with_wide_indices(kernel: Any, places: tuple[int, ...]) -> Any:
    """Return a copy of a kernel that has int64 sizes and strides for the arrays at these places."""
    import cuda.tile as ct

    old: Any = kernel_function(kernel)
    new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
    names = list(inspect.signature(old).parameters)
    new.__annotations__ = old.__annotations__ | {names[place]: ct.IndexedWithInt64 for place in places}
    return ct.kernel(new)
