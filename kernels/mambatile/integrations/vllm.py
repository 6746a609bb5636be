"""Our kernels under the names, signatures and conventions of vLLM 0.36.0's `model_executor.layers.mamba.ops`.

Slot 0 is padding, results go to `out`, and the step takes dt_bias before z. Arguments that only steer vLLM's own
launches are accepted and not read.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mambatile.conv1d import api as conv
from mambatile.integrations.engines import activation_of, convolve_requests, in_use, new_states, refuse, without
from mambatile.prefill.api import mamba_chunk_scan_varlen
from mambatile.step import api as step

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "mamba_chunk_scan_combined_varlen", "selective_state_update"]

NULL_BLOCK_ID, PAD_SLOT_ID = 0, -1


def mamba_chunk_scan_combined_varlen(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    cu_seqlens: Tensor,
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    seq_idx: Tensor,
    out: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_intermediate_states: bool = False,
    state_dtype: torch.dtype | None = None,
    final_states_out: Tensor | None = None,
    final_state_indices: Tensor | None = None,
) -> Tensor | None:
    """Write `out`. Return the state after each of vLLM's chunks, or each request's, or None if those have a pool."""
    if final_states_out is not None and (return_intermediate_states or final_state_indices is None):
        raise ValueError("final_states_out needs final_state_indices, and does not go with return_intermediate_states.")
    count = len(cu_seqlens) - 1
    options: dict[str, Any] = {"D": D, "z": z, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
    if initial_states is None:
        options["has_initial_state"] = x.new_zeros(count, dtype=torch.bool)
    if return_intermediate_states:
        ends = cu_chunk_seqlens[1:]
        pool, slots = new_states(x, C, len(ends), state_dtype), cu_seqlens.new_full((count,), -1)
        options |= {"checkpoint_tokens": ends - 1, "checkpoint_indices": torch.arange(len(ends), device=x.device)}
    elif final_states_out is not None and final_state_indices is not None:
        pool, slots = final_states_out, final_state_indices
    else:
        pool, slots = new_states(x, C, count, state_dtype).zero_(), torch.arange(count, device=x.device)
    mamba_chunk_scan_varlen(x, dt, A, B, C, cu_seqlens, pool, slots, out=out, initial_states=initial_states, **options)
    return None if pool is final_states_out else pool


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    z: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    dst_state_batch_indices: Tensor | None = None,
    null_block_id: int = NULL_BLOCK_ID,
    out: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    is_blackwell: bool = False,
    enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> None:
    """Write `out`. With num_accepted_tokens the indices are tables, and the state after each token is kept."""
    refuse(enable_stochastic_rounding=enable_stochastic_rounding)
    if out is None:
        raise ValueError("out is None, but vLLM's step returns nothing and writes its result there.")
    count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1

    def slots(indices: Tensor | None) -> Tensor | None:
        if indices is None or state_batch_indices is None:
            return None
        table = indices[:count] if indices.ndim == 2 else indices[:count, None]
        return table[:, 0] if num_accepted_tokens is None else table

    step.selective_state_update(
        *(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, slots(state_batch_indices)),
        out=out,
        dst_state_batch_indices=slots(dst_state_batch_indices),
        pad_slot_id=null_block_id,
        cu_seqlens=cu_seqlens,
        num_accepted_tokens=num_accepted_tokens,
    )


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = PAD_SLOT_ID,
    null_block_id: int = NULL_BLOCK_ID,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """x and the result are (dim, tokens)."""
    slots = without(cache_indices, pad_slot_id, null_block_id)
    return convolve_requests(x, weight, bias, conv_states, query_start_loc, slots, has_initial_state, activation)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int = NULL_BLOCK_ID,
    validate_data: bool = False,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """Without `out`, the result overwrites x. Of a table of indices only the first column counts."""
    tokens = max_query_len if query_start_loc is not None else x.shape[2] if x.ndim == 3 else 1
    if conv_state_indices is not None and conv_state_indices.ndim == 2:
        conv_state_indices = conv_state_indices[:, 0]
    return conv.causal_conv1d_update(
        *(x, in_use(conv_state, weight, 1 if num_accepted_tokens is None else tokens), weight, bias),
        activation=activation_of(activation),
        conv_state_indices=conv_state_indices,
        out=x if out is None else out,
        pad_slot_id=null_block_id,
        cu_seqlens=query_start_loc,
        num_accepted_tokens=num_accepted_tokens,
    )
