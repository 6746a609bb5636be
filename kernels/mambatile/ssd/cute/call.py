"""The Hopper kernel's arguments. The host fills these with Python's numbers, and the kernel sees CuTe DSL's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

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


class Arrays(NamedTuple):
    x: Array
    B: Array
    C: Array
    y: Array
    z: Array
    dt: Array
    A: Array
    D: Array
    dt_bias: Array
    seq_idx: Array
    sources: Array  # of states, by slot
    targets: Array
    items: Array  # the table of a call on requests
    flags: Array  # zeros: the counter of tickets, then a flag for each warp that walks


class Sizes(NamedTuple):
    batch: Any
    length: Any
    heads: Any
    groups: Any
    headdim: Any
    dstate: Any
    softplus: Any
    ahead: Any


NO_ARRAY = tuple(Array())
_UNUSED = ((0, 0, 0), (0, 0), (0,), (), ())


def array_of(tensor: Tensor | None) -> Any:
    """Return the fields of its `Array`."""
    if tensor is None:
        return NO_ARRAY
    strides = tensor.stride()
    return (tensor.data_ptr(), KINDS[tensor.dtype], *strides[:3], *_UNUSED[len(strides)])
