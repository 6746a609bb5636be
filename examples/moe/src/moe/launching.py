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
    if max(*tensor.shape, *tensor.stride()) >= 2**31:
        raise ValueError(f"{name} has a size or a stride of 2^31 or more, which cuTile's indices cannot hold.")
