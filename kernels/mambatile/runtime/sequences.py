"""`cu_seqlens`: checking it, and turning it into `seq_idx`. The host never waits for a GPU to read it."""

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, sizes_of
from mambatile.runtime.registration import is_traced


def count_sequences(cu_seqlens: Tensor, device: torch.device) -> int:
    """Check its form."""
    (count,) = sizes_of("cu_seqlens", cu_seqlens, ("boundaries",))
    expect("cu_seqlens", cu_seqlens, ("boundaries",), (count,), device, INTEGERS)
    if not count:
        raise ValueError("cu_seqlens is empty; it must start with 0.")
    return count - 1


def is_readable(indices: Tensor) -> bool:
    """Return whether the host can read them for free."""
    return indices.is_cpu and not is_traced(indices)


def read_boundaries(cu_seqlens: Tensor, length: int) -> list[int]:
    """Return its checked values. On a GPU this waits for the device."""
    ends: list[int] = cu_seqlens.tolist()
    if ends[0] != 0 or ends != sorted(ends) or ends[-1] > length:
        raise ValueError(f"cu_seqlens is {cu_seqlens}; it must rise from 0 to at most x's length, {length}.")
    return ends


def labels_of(cu_seqlens: Tensor, length: int) -> Tensor:
    """Return (1, length): each token's sequence, and -1 past the last one."""
    token = torch.arange(length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    number = torch.bucketize(token, cu_seqlens[1:].contiguous(), out_int32=True, right=True)
    return number.masked_fill(token >= cu_seqlens[-1], -1)[None]


def rises(cu_seqlens: Tensor, length: int) -> Tensor:
    """Return whether it rises from 0 to at most the length."""
    return (cu_seqlens[0] == 0) & (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1] <= length)
