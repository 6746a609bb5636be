"""The public function of prefill, and its registered operator."""

import math
from functools import cache
from typing import Any

from torch import Tensor

from mambatile.prefill import torch_backend
from mambatile.prefill.problem import PrefillProblem
from mambatile.runtime import pools
from mambatile.runtime.backends import TORCH, Backend, cutile_obstacle, on_cute
from mambatile.runtime.dispatch import Dispatcher


def mamba_chunk_scan_varlen(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    cu_seqlens: Tensor,
    states: Tensor,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    checkpoint_tokens: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    out: Tensor | None = None,
    *,
    initial_states: Tensor | None = None,
) -> Tensor:
    """The scan of `mamba_chunk_scan_combined` over packed requests. Each starts from its slot, and ends in it.

    A request gets the same bits whatever shares its batch. No index is read on the host.

    Args:
        x, z: (tokens, heads, headdim), in bfloat16, float16 or float32.
        dt: (tokens, heads).
        A, dt_bias: (heads,).
        B, C: (tokens, groups, dstate).
        cu_seqlens: (sequences + 1,), rising from 0. Tokens past its last entry are padding, and get zeros.
        states: (slots, heads, headdim, dstate), the pool, in any of the three dtypes. It is updated in place.
        state_indices: (sequences,), each one's slot, and no slot twice. Without it, sequence i has slot i.
            A negative one starts from zero and keeps nothing. One past the last slot gives NaN.
        has_initial_state: (sequences,) of bool, by default all. The others start from zero, whatever their slots hold.
            An empty sequence leaves its slot alone.
        checkpoint_tokens: (checkpoints,), in any order: the tokens of the row after which the state is wanted too.
        checkpoint_indices: (checkpoints,), the slots for those states, which no sequence may have.
            A checkpoint with a negative slot, or outside the sequences, is left out.
        D: (heads,) or (heads, headdim).
        out: as x, for the result. It may be x.
        initial_states: (sequences, heads, headdim, dstate), to start from in the place of the slots.

    Returns:
        y, as x. It requires no gradient.
    """
    pool = (cu_seqlens, states, state_indices, has_initial_state, checkpoint_tokens, checkpoint_indices)
    y: Tensor = dispatch(x, (x, dt, A, B, C, *pool, D, z, dt_bias, bool(dt_softplus), dt_limit, out, initial_states))
    return y if out is None else out


def _fake(*arguments: Any) -> Tensor:
    problem = PrefillProblem(*arguments)
    return problem.x.new_empty(problem.x.shape if problem.out is None else 0)


@cache
def _cutile() -> Any:
    from mambatile.prefill import cutile  # cuTile has no wheel for some platforms

    return cutile


@cache
def _cute() -> Any:
    from mambatile.prefill import cute  # likewise

    return cute


dispatch = Dispatcher(
    "mamba_chunk_scan_varlen",
    f"Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, {pools.SCHEMA}, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "bool dt_softplus, float[] dt_limit, Tensor(b!)? out, Tensor? initial_states",
    PrefillProblem,
    [
        on_cute(_cute),
        Backend[PrefillProblem]("cutile", lambda problem: _cutile().forward(problem), unavailable=cutile_obstacle),
        Backend(TORCH, torch_backend.forward),
    ],
    _fake,
)
