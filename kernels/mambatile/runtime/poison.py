"""Making unwritten memory visible."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mambatile.runtime.registration import is_operator

PLACES = [
    *((torch, name) for name in ("empty", "empty_like", "empty_strided")),
    *((Tensor, name) for name in ("new_empty", "new_empty_strided")),
]
UNINITIALISED = {getattr(*place): place for place in PLACES}
BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
INTEGERS = {torch.bool: 1} | {
    dtype: torch.iinfo(dtype).max for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
}

_lock = threading.Lock()
_users = 0


class PoisonedMemory(TorchFunctionMode):
    """Inside `with PoisonedMemory():`, new uninitialised tensors hold NaN, or the largest integer.

    Otherwise the allocator hands back the last call's buffers, and a kernel that skips part of its output
    passes on the right answer that was left there.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_compiling() and (func in BACKWARD or is_operator(func)):
            with _replacing_the_functions():
                return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        return _poisoned(result) if func in UNINITIALISED else result


def poison_of(dtype: torch.dtype) -> float:
    return INTEGERS.get(dtype, math.nan)


def _poisoned(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.dtype in INTEGERS:
        tensor.detach().fill_(poison_of(tensor.dtype))
    return tensor


@contextmanager
def _replacing_the_functions() -> Iterator[None]:
    """PyTorch suspends a mode for the whole of a call that it sees, and these calls run other Python code."""

    def poisoning(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        # A module that is imported meanwhile may keep this.
        return lambda *args, **kwargs: _poisoned(original(*args, **kwargs)) if _users else original(*args, **kwargs)

    def count(change: int) -> None:
        global _users
        with _lock:
            _users += change
            for original, place in UNINITIALISED.items():
                setattr(*place, poisoning(original) if _users else original)

    count(1)
    try:
        yield
    finally:
        count(-1)
