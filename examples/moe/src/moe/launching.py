"""What both operators' launchers share."""

from typing import Any, TypeAlias

import cuda.tile as ct
import torch
from torch import Tensor

Int: TypeAlias = ct.Constant[int]


def launch(kernel: Any, blocks: int, *arguments: Any) -> None:
    if blocks:
        ct.launch(torch.cuda.current_stream(), (blocks,), kernel, arguments)


def next_power_of_2(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


def check_matrix(name: str, tensor: Tensor, is_index: bool = False) -> None:
    if tensor.ndim != 2 or (tensor.dtype != torch.int32 if is_index else not tensor.is_floating_point()):
        kind = "int32" if is_index else "floating point"
        raise ValueError(f"{name} is {tuple(tensor.shape)} of {tensor.dtype}; it must be a matrix of {kind}.")
    if sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) >= 2**31:
        raise ValueError(f"{name} spans 2^31 elements or more, which cuTile's indices cannot. Split the tokens.")
