"""The public function of the decode step, and its registered operator."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from mambatile.runtime import drafts
from mambatile.runtime.backends import TORCH, Backend, cutile_obstacle
from mambatile.runtime.dispatch import Dispatcher
from mambatile.step import torch_backend
from mambatile.step.problem import StepProblem, with_heads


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
    *,
    out: Tensor | None = None,
    dst_state_batch_indices: Tensor | None = None,
    pad_slot_id: int | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    parent_tokens: Tensor | None = None,
    draft_states: Tensor | None = None,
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
        out: as x, for the result. It may be x.
        dst_state_batch_indices: (batch,), the slots to write, if they are not those that are read. A slot of padding
            keeps nothing. No request may write a slot that another one reads.
        pad_slot_id: one more index that means padding, such as vLLM's 0.

    A request may have several tokens. Then x, dt, B, C and z have an axis of them after the batch, or else:

        cu_seqlens: (batch + 1,). Their first axis then holds all requests' tokens, one request after another.
        dst_state_batch_indices: (batch, tokens) keeps the state after each token, and not just the last.
        state_batch_indices: (batch, tokens) is such a table of slots, and by default also the one to write.
        num_accepted_tokens: (batch,). A request starts from column num_accepted_tokens - 1 of that, or else from 0.
        draft_states: (rows, tokens, heads, headdim, dstate) takes the state after each token, and the pool stays as
            it is. A request's row is its destination, or else its slot.
        parent_tokens: (batch, tokens), for a tree. Each token follows that earlier one of its request. Any other value
            means the token before.

    The axes of heads and groups may be left out, as in Mamba-1.

    Returns:
        y, as x and by default contiguous. It requires no gradient: the step is not differentiable.
    """
    arguments: tuple[Any, ...] = (state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices, out)
    arguments += (dst_state_batch_indices, pad_slot_id, cu_seqlens, num_accepted_tokens, parent_tokens, draft_states)
    headless = getattr(state, "ndim", None) == 3
    if headless or getattr(B, "ndim", None) == 2:
        arguments = with_heads(arguments)
    y: Tensor = dispatch(arguments[1], arguments)
    return out if out is not None else y.squeeze(1) if headless and y.ndim == 3 else y


def _checked(*arguments: Any) -> StepProblem:
    problem = StepProblem._make(drafts.gathered(arguments, 11))
    problem.check()
    return problem


def _fake(*arguments: Any) -> Tensor:
    problem = _checked(*arguments)
    return problem.x.new_empty(problem.x.shape if problem.out is None else 0)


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
    f"bool dt_softplus, Tensor? state_batch_indices, {drafts.SCHEMA}",
    _checked,
    BACKENDS,
    _fake,
)
