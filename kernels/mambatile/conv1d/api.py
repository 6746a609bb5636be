"""The public functions of the convolution, and their registered operators."""

from functools import cache
from typing import Any

from torch import Tensor

from mambatile.conv1d import torch_backend
from mambatile.conv1d.problem import ConvProblem, UpdateProblem, VarlenProblem, is_silu, new_like
from mambatile.runtime import drafts, pools
from mambatile.runtime.arguments import expect, require_writable
from mambatile.runtime.backends import TORCH, Backend, cutile_obstacle
from mambatile.runtime.dispatch import Dispatcher
from mambatile.runtime.pools import Requests
from mambatile.runtime.registration import Derivative


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """The causal depthwise convolution, with causal-conv1d's arguments. For each batch row and channel:

        y[t] = activation(bias + sum over k of weight[k] * x[t - (width - 1) + k])

    Args:
        x: (batch, dim, length), with either of the last two axes innermost. Every tensor may be bfloat16, float16 or
            float32.
        weight: (dim, width).
        bias: (dim,).
        seq_idx: (batch, length). No token sees past a change in it. A negative one marks padding, which gives zeros.
        initial_states: (batch, dim, width - 1), the tokens before the row. They belong to its first sequence.
        return_final_states: whether to return the last width - 1 tokens too. It does not go with seq_idx.
        final_states_out: (batch, dim, width - 1), to which those are then written. It may be initial_states.
        activation: "silu" or its other name "swish", or None.

    Returns:
        y, as x and in its layout. With return_final_states, a tuple: y, then the final states.
    """
    arguments = (x, weight, bias, seq_idx, initial_states, bool(return_final_states), is_silu(activation))
    y, final = dispatch(x, arguments)
    if not return_final_states:
        return y
    if final_states_out is None:
        return y, final
    expect("final_states_out", final_states_out, ("batch", "dim", "width - 1"), final.shape, x.device)
    require_writable("final_states_out", final_states_out)
    # The caller's buffer joins no graph, or the next call's backward pass would reach back into this one.
    return y, (final_states_out.detach() if final.requires_grad else final_states_out).copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    out: Tensor | None = None,
    dst_conv_state_indices: Tensor | None = None,
    pad_slot_id: int | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    parent_tokens: Tensor | None = None,
    draft_states: Tensor | None = None,
) -> Tensor:
    """The convolution's next tokens, with causal-conv1d's arguments. The state holds those before, and is updated.

    Args:
        x: (batch, dim), or (batch, dim, length).
        conv_state: (slots, dim, state_len), with state_len at least width - 1. The newest token is last.
        weight: (dim, width).
        bias: (dim,).
        activation: "silu" or its other name "swish", or None.
        cache_seqlens: (batch,). With it the state is a ring, and x's tokens go in from cache_seqlens % state_len on.
        conv_state_indices: (batch,), each row's slot, and no slot twice. Without it, row i has slot i.
            A negative one is padding, and gives zeros. One past the last slot gives NaN. Neither changes the state.
        out: as x, for the result. It may be x.

    The other keywords are those of `selective_state_update`, and do not go with cache_seqlens. With cu_seqlens, x is
    (tokens, dim). draft_states is (rows, tokens, dim, state_len). num_accepted_tokens also goes with one slot for each
    request, as in vLLM: from its start the slot then holds width - 2 tokens, and all of the last call's.

    Returns:
        y, as x. It requires no gradient: the step is not differentiable.
    """
    arguments = (conv_state, x, weight, bias, is_silu(activation), cache_seqlens, conv_state_indices, out)
    more = (dst_conv_state_indices, pad_slot_id, cu_seqlens, num_accepted_tokens, parent_tokens, draft_states)
    y: Tensor = dispatch_update(x, arguments + more)
    return y if out is None else out


def causal_conv1d_varlen(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    states: Tensor,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    checkpoint_tokens: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The convolution over packed requests. Each starts from its slot, and leaves its last tokens there.

    Args:
        x: (tokens, dim).
        weight: (dim, width).
        bias: (dim,).
        states: (slots, dim, state_len), the pool, with state_len at least width - 1. The newest token is last.
        activation: "silu" or its other name "swish", or None.

    The other arguments are those of `mamba_chunk_scan_varlen`.

    Returns:
        y, as x. It requires no gradient.
    """
    requests = (cu_seqlens, states, state_indices, has_initial_state, checkpoint_tokens, checkpoint_indices)
    y: Tensor = dispatch_varlen(x, (x, weight, bias, is_silu(activation), *requests, out))
    return y if out is None else out


def _checked(*arguments: Any) -> ConvProblem:
    problem = ConvProblem._make(arguments)
    problem.check()
    return problem


def _checked_update(*arguments: Any) -> UpdateProblem:
    problem = UpdateProblem._make(drafts.gathered(arguments, 7))
    problem.check()
    return problem


def _checked_varlen(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, *rest: Any) -> VarlenProblem:
    problem = VarlenProblem(x, weight, bias, silu, Requests(*rest[:6]), rest[6])
    problem.check()
    return problem


def _fake_result(problem: UpdateProblem | VarlenProblem) -> Tensor:
    return new_like(problem.x) if problem.out is None else problem.x.new_empty(0)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = _checked(*arguments)
    return new_like(problem.x), problem.new_final_states()


def _both(problem: ConvProblem, result: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor]:
    y, final = result
    return y, problem.new_final_states() if final is None else final


@cache
def _cutile() -> Any:
    from mambatile.conv1d import policy  # cuTile has no wheel for some platforms

    return policy


dispatch = Dispatcher(
    "causal_conv1d_fn",
    "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states, bool return_final_states, "
    "bool silu",
    _checked,
    [
        Backend[ConvProblem](
            "cutile",
            lambda problem: _cutile().forward(problem),
            lambda *given: _cutile().backward(*given),
            cutile_obstacle,
        ),
        Backend(TORCH, torch_backend.forward),
    ],
    _fake,
    Derivative(results=2, new_gradient=new_like),
    _both,
)
dispatch_update = Dispatcher(
    "causal_conv1d_update",
    "Tensor(a!) conv_state, Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? cache_seqlens, "
    f"Tensor? conv_state_indices, {drafts.SCHEMA}",
    _checked_update,
    [
        Backend[UpdateProblem]("cutile", lambda problem: _cutile().advance(problem), unavailable=cutile_obstacle),
        Backend(TORCH, torch_backend.advance),
    ],
    lambda *arguments: _fake_result(_checked_update(*arguments)),
)
dispatch_varlen = Dispatcher(
    "causal_conv1d_varlen",
    f"Tensor x, Tensor weight, Tensor? bias, bool silu, {pools.SCHEMA}, Tensor(b!)? out",
    _checked_varlen,
    [
        Backend[VarlenProblem]("cutile", lambda problem: _cutile().prefill(problem), unavailable=cutile_obstacle),
        Backend(TORCH, torch_backend.prefill),
    ],
    lambda *arguments: _fake_result(_checked_varlen(*arguments)),
)
