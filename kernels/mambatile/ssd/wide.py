"""Calls whose strides pass cuTile's 32 bits. They run row by row, since a batch of one never uses its stride.

The other operators take int64 indices there, which the scan's loops over an array's size cannot.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from mambatile.runtime import wide
from mambatile.ssd.problem import PER_ROW, ScanProblem, Shape


def is_wide(shape: Shape, tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether one of these tensors is, or a new one like x or B would be."""
    strides = [max(tensor.stride()) for tensor in tensors if tensor is not None]
    row = shape.length * max(shape.heads * shape.headdim, shape.groups * shape.dstate)
    return max(row, *strides) >= wide.STRIDE_LIMIT


def row(tensor: Tensor, index: int) -> Tensor:
    """Return one to be read. It is a copy if another stride is too large as well."""
    one: Tensor = wide.narrowed(tensor[index, None])
    return one.contiguous() if wide.is_wide(one) else one


def problem_row(problem: ScanProblem, index: int) -> ScanProblem:
    rows: dict[str, Any] = {name: row(each, index) for name in PER_ROW if (each := getattr(problem, name)) is not None}
    return replace(problem, **rows)
