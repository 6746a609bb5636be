"""Tensors as a kernel's arguments. The host fills them with Python's numbers, and the kernel sees CuTe DSL's."""

from math import gcd
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

Given = TypeVar("Given", bound=Tensor | None)

ALIGNMENT = 8  # elements, for TMA's 16 bytes
PAIR = 2  # elements of a fragment, which a thread moves at once

ABSENT, BFLOAT16, FLOAT16, FOUR_BYTES, EIGHT_BYTES = range(5)
KINDS = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float32: FOUR_BYTES,
    torch.int32: FOUR_BYTES,
    torch.int64: EIGHT_BYTES,
}


class Array(NamedTuple):
    """A tensor whose dtype is known only at run time, so that one kernel serves all. A fourth axis has stride 1."""

    address: Any = 0
    kind: Any = ABSENT
    stride0: Any = 0
    stride1: Any = 0
    stride2: Any = 0


NO_ARRAY = tuple(Array())
_UNUSED = ((0, 0, 0), (0, 0), (0,), (), ())


def array_of(tensor: Tensor | None) -> Any:
    """Return the fields of its `Array`."""
    if tensor is None:
        return NO_ARRAY
    strides = tensor.stride()
    return (tensor.data_ptr(), KINDS[tensor.dtype], *strides[:3], *_UNUSED[len(strides)])


def is_aligned(tensor: Tensor, elements: int = ALIGNMENT) -> bool:
    """Return whether each row is contiguous, and starts on a multiple of so many elements."""
    *outer, inner = tensor.stride()
    if inner != 1 or tensor.data_ptr() % (elements * tensor.itemsize):
        return False
    if 0 not in outer and not gcd(*outer) % elements:  # the usual case, in half the time
        return True
    return all(size == 1 or (stride and not stride % elements) for size, stride in zip(tensor.shape, outer))  # noqa: B905


def aligned(tensor: Given, elements: int = ALIGNMENT) -> Given:
    if tensor is None or is_aligned(tensor, elements):
        return tensor
    return cast("Given", tensor.clone(memory_format=torch.contiguous_format))


def mapped(tensor: Tensor | None) -> tuple[int, ...]:
    """As `array_of`, for TMA. An axis of size 1 may have any stride, but TMA takes only aligned ones."""
    if tensor is None:
        return NO_ARRAY
    (batch, length, heads, _), (of_batch, of_token, of_head, _) = tensor.shape, tensor.stride()
    strides = of_batch if batch > 1 else 8, of_token if length > 1 else 8, of_head if heads > 1 else 8
    return tensor.data_ptr(), 1, *strides
