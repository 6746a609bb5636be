"""Making unwritten memory visible."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

UNINITIALISED = {
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
}


class PoisonedMemory(TorchFunctionMode):
    """Inside `with PoisonedMemory():`, new uninitialised tensors hold NaN.

    Otherwise the allocator hands back the last call's buffers, and a kernel that skips part of its output
    passes on the right answer that was left there.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in UNINITIALISED and result.is_floating_point():
            result.detach().fill_(math.nan)
        return result
