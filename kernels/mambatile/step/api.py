"""The public function of the decode step, and its registered operator."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from mambatile.runtime.backends import TORCH, Backend, cutile_obstacle
from mambatile.runtime.dispatch import Dispatcher
from mambatile.step import torch_backend
from mambatile.step.problem import StepProblem


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token of the scan, in place, with mamba_ssm's arguments. For each batch row and head:

        d = softplus(dt + dt_bias)
        S = exp(A * d) * S + outer(d * x, B)
        y = (S @ C + D * x) * silu(z)

    Args:
        state: (slots, heads, headdim, dstate). Every tensor may be bfloat16, float16 or float32.
        x, dt, z: (batch, heads, headdim).
        A: (heads, headdim, dstate). It is fastest if A, dt and dt_bias are expanded from one value for each head.
        B, C: (batch, groups, dstate). Head h reads group h // (heads / groups).
        D, dt_bias: (heads, headdim).
        dt_softplus: whether to apply the softplus.
        state_batch_indices: (batch,), each row's slot, and no slot twice. Without it, row i has slot i.
            A negative one is padding, and gives zeros. One past the last slot gives NaN. Neither changes the state.

    The axes of heads and groups may be left out, as in Mamba-1.

    Returns:
        y, as x and contiguous. It requires no gradient: the step is not differentiable.
    """
    arguments = (state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices)
    headless = getattr(state, "ndim", None) == 3
    if headless or getattr(B, "ndim", None) == 2:
        arguments = StepProblem._make(arguments).with_heads()
    y: Tensor = dispatch(arguments[1], arguments)
    return y.squeeze(1) if headless else y


def _checked(*arguments: Any) -> StepProblem:
    problem = StepProblem._make(arguments)
    problem.check()
    return problem


@cache
def _kernel() -> Callable[[StepProblem], Tensor]:
    from mambatile.step.policy import forward  # cuTile has no wheel for some platforms

    return forward


BACKENDS = [
    Backend[StepProblem]("cutile", lambda problem: _kernel()(problem), unavailable=cutile_obstacle),
    Backend(TORCH, torch_backend.forward),
]
dispatch = Dispatcher(
    "selective_state_update",
    "Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "bool dt_softplus, Tensor? state_batch_indices",
    _checked,
    BACKENDS,
    lambda state, x, *rest: _checked(state, x, *rest).x.new_empty(x.shape),
)
