"""What `torch.compile` makes of the norm's formula in PyTorch, compiled for each shape on its own."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mambatile.norm import torch_backend
from mambatile.norm.problem import NormProblem

MOST_SHAPES = 4096


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    return _compiled()(NormProblem(x, weight, bias, z, eps, group_size, norm_before_gate))


@cache
def _compiled() -> Callable[[NormProblem], Tensor]:
    from torch._dynamo import config

    config.recompile_limit = config.accumulated_recompile_limit = MOST_SHAPES  # by default it stops at the ninth
    return torch.compile(torch_backend.forward, fullgraph=True, dynamic=False)
