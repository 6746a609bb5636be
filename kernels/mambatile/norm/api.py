"""The public function of the norm, and its registered operator."""

from functools import cache
from typing import Any

from torch import Tensor

from mambatile.norm import torch_backend
from mambatile.norm.problem import NormProblem
from mambatile.runtime.backends import TORCH, Backend, cutile_obstacle
from mambatile.runtime.dispatch import Dispatcher
from mambatile.runtime.registration import Derivative


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """Gated RMSNorm, with mamba_ssm's arguments. For each group of channels:

        norm(v) = v / sqrt(mean(v^2) + eps) * weight + bias
        y       = norm(x) * silu(z)  if norm_before_gate  else  norm(x * silu(z))

    Args:
        x: (..., channels), in bfloat16, float16 or float32.
        weight: (channels,), or (group_size,) for one weight that all groups share.
        bias: as weight.
        z: as x.
        group_size: channels in a group. None makes them all one group.

    Returns:
        y, as x and contiguous.
    """
    y: Tensor = dispatch(x, (x, weight, bias, z, eps, group_size, norm_before_gate))
    return y


def _checked(*arguments: Any) -> NormProblem:
    problem = NormProblem._make(arguments)
    problem.check()
    return problem


@cache
def _cutile() -> Any:
    from mambatile.norm import policy  # cuTile has no wheel for some platforms

    return policy


BACKENDS = [
    Backend[NormProblem](
        "cutile",
        lambda problem: _cutile().forward(problem),
        lambda problem, result_gradients, wanted: _cutile().backward(problem, result_gradients[0], wanted),
        cutile_obstacle,
    ),
    Backend(TORCH, torch_backend.forward),
]
dispatch = Dispatcher(
    "rmsnorm_fn",
    "Tensor x, Tensor weight, Tensor? bias, Tensor? z, float eps, SymInt? group_size, bool norm_before_gate",
    _checked,
    BACKENDS,
    lambda x, *rest: (_checked(x, *rest).x.new_empty(x.shape),),
    Derivative(results=1),
)
