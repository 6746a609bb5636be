"""Calls whose batch strides pass cuTile's 32 bits. A batch of one never uses that stride, so they run row by row."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from mambatile.ssd.problem import ScanProblem, Shape

STRIDE_LIMIT = 2**31
PER_ROW = ("x", "dt", "B", "C", "z", "initial_states", "seq_idx")


def is_wide(shape: Shape, tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether one of these tensors is, or a new one like x or B would be."""
    strides = [tensor.stride()[0] for tensor in tensors if tensor is not None]
    return max(shape.length * max(shape.heads * shape.headdim, shape.groups * shape.dstate), *strides) >= STRIDE_LIMIT


def row(tensor: Tensor, index: int) -> Tensor:
    """With a batch stride that fits."""
    one = tensor[index]
    return one.as_strided((1, *one.shape), (one.stride(0), *one.stride()))


def problem_row(problem: ScanProblem, index: int) -> ScanProblem:
    rows: dict[str, Any] = {name: row(each, index) for name in PER_ROW if (each := getattr(problem, name)) is not None}
    return replace(problem, **rows)


def fitted(tensor: Tensor) -> Tensor:
    """A new tensor, as a kernel can take it."""
    return row(tensor, 0) if tensor.stride(0) >= STRIDE_LIMIT and len(tensor) == 1 else tensor
