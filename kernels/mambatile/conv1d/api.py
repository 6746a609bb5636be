"""The public functions of the convolution, and their registered operators."""

from functools import cache
from typing import Any

from torch import Tensor

from mambatile.conv1d import torch_backend
from mambatile.conv1d.problem import ConvProblem, UpdateProblem, is_silu, new_like
from mambatile.runtime.arguments import expect, require_writable
from mambatile.runtime.backends import TORCH, Backend, cutile_obstacle
from mambatile.runtime.dispatch import Dispatcher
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

    Returns:
        y, as x. It requires no gradient: the step is not differentiable.
    """
    y: Tensor = dispatch_update(
        x, (conv_state, x, weight, bias, is_silu(activation), cache_seqlens, conv_state_indices)
    )
    return y


def _checked(*arguments: Any) -> ConvProblem:
    problem = ConvProblem._make(arguments)
    problem.check()
    return problem


def _checked_update(*arguments: Any) -> UpdateProblem:
    problem = UpdateProblem._make(arguments)
    problem.check()
    return problem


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
    "Tensor? conv_state_indices",
    _checked_update,
    [
        Backend[UpdateProblem]("cutile", lambda problem: _cutile().advance(problem), unavailable=cutile_obstacle),
        Backend(TORCH, torch_backend.advance),
    ],
    lambda *arguments: new_like(_checked_update(*arguments).x),
)
