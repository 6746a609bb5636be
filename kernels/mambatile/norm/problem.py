"""One call's arguments, checked once."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import expect, require_dtype, require_tensor

WHOLE = (int, torch.SymInt)


class Shape(NamedTuple):
    """What the speed of a call depends on."""

    rows: int
    groups: int  # in a row; heads count as groups
    width: int  # of one group
    dtype: torch.dtype


class NormProblem(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    z: Tensor | None
    eps: float
    group_size: int | None
    norm_before_gate: bool

    @property
    def width(self) -> int:
        """Of one group."""
        return self.x.shape[-1] if self.group_size is None else self.group_size

    @property
    def shape(self) -> Shape:
        x, z, sizes = self.x, self.z, self.x.shape
        width = self.group_size or sizes[-1]
        groups = sizes[-1] // width
        if groups == 1 and len(sizes) > 2 and not (_has_rows(x) and (z is None or _has_rows(z))):
            groups = sizes[-2]  # the heads of a slice of a projection: merging them with the rows would take a copy
        return Shape(x.numel() // (groups * width), groups, width, x.dtype)

    @property
    def is_empty(self) -> bool:
        return not self.x.numel()

    def check(self) -> None:
        x, weight, bias, z, eps, group_size, _ = self
        if not (sizes := require_tensor("x", x).shape):
            raise ValueError("x has shape (); it must be (..., channels).")
        channels, device = sizes[-1], x.device
        require_dtype("x", x)
        if group_size is not None and (not isinstance(group_size, WHOLE) or group_size < 1 or channels % group_size):
            raise ValueError(f"group_size is {group_size!r}; it must be a divisor of x's {channels} channels.")
        shared = group_size is not None and require_tensor("weight", weight).shape == (group_size,)
        axis, size = ("group_size", self.width) if shared else ("channels", channels)
        expect("weight", weight, (axis,), (size,), device)
        if bias is not None:
            expect("bias", bias, (axis,), (size,), device)
        if z is not None:
            expect("z", z, (), sizes, device)
        if not isinstance(eps, (float, int)) or not 0 <= eps < math.inf:
            raise ValueError(f"eps is {eps!r}; it must be a finite number, zero or more.")


def _has_rows(tensor: Tensor) -> bool:
    """Return whether all axes but the last merge into one without a copy."""
    if tensor.is_contiguous():
        return True
    axes = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return all(outer == size * stride for (_, outer), (size, stride) in pairwise(axes))
