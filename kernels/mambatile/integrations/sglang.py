"""Our kernels under the names, signatures and conventions of SGLang 1.0.1's `kernels.ops.mamba`.

The scan and the step return no output and write it to `out`. Arguments that only steer SGLang's own launches are
accepted and not read.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mambatile.conv1d import api as conv
from mambatile.integrations.engines import activation_of, convolve_requests, in_use, new_states, refuse, without
from mambatile.prefill.api import mamba_chunk_scan_varlen
from mambatile.ssd import api as scan
from mambatile.step import api as step

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "mamba_chunk_scan_combined", "selective_state_update"]

PAD_SLOT_ID = -1


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    out: Tensor | None = None,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    return_intermediate_states: bool = False,
    state_dtype: torch.dtype | None = None,
    return_track_states: bool = False,
    track_seq_idx: Tensor | None = None,
    track_end_locs: Tensor | None = None,
) -> Any:
    """Write `out`, and return those of these that are asked for: the state that enters each chunk of the row, the
    row's final state, each request's, and the tracked ones."""
    if out is None:
        raise ValueError("out is None, but SGLang's scan does not return its output and writes it there.")
    options: dict[str, Any] = {"D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
    if not return_varlen_states:
        if return_intermediate_states or return_track_states:
            raise NotImplementedError("The states within a row are offered only with return_varlen_states.")
        options |= {"z": z, "initial_states": initial_states, "seq_idx": seq_idx, "return_final_states": True}
        y, final = scan.mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, **options)
        out.copy_(y)
        return final if return_final_states else None
    if cu_seqlens is None or len(x) != 1:
        raise ValueError("return_varlen_states needs cu_seqlens, and x with a batch of 1.")

    # One pool holds the requests' states, then those that enter the chunks, then the tracked ones.
    count, length = len(cu_seqlens) - 1, x.shape[1]
    chunks = -(-length // chunk_size) if return_intermediate_states or return_track_states else 0
    ends = [torch.arange(chunks, device=x.device) * chunk_size]
    if return_track_states and track_seq_idx is not None and track_end_locs is not None:
        ends.append(track_end_locs.to(x.device))
    tokens = torch.cat(ends) - 1
    pool = new_states(x, C, count + len(tokens), state_dtype)
    pool[:count] = 0 if initial_states is None else initial_states
    pool[count : count + min(chunks, 1)] = pool[:1]
    if len(tokens):
        options |= {"checkpoint_tokens": tokens, "checkpoint_indices": torch.arange(count, len(pool), device=x.device)}
    options |= {"z": None if z is None else z[0], "out": out[0], "initial_states": initial_states}
    mamba_chunk_scan_varlen(x[0], dt[0], A, B[0], C[0], cu_seqlens, pool, **options)

    states, entering, tracked = pool.split([count, chunks, len(tokens) - chunks])
    if return_track_states:
        return entering[None], states, tracked[None] if len(tracked) else None
    found = [entering[None]] * return_intermediate_states + ([states[-1:].float()] if return_final_states else [])
    return (*found, states) if found else states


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
    pad_slot_id: int = PAD_SLOT_ID,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> None:
    """Write `out`. Keeping each token's state and updating the pool too takes two launches."""
    refuse(enable_stochastic_rounding=enable_stochastic_rounding)
    if out is None:
        raise ValueError("out is None, but SGLang's step returns nothing and writes its result there.")
    arguments = (state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, without(state_batch_indices, pad_slot_id))
    advance = partial(step.selective_state_update, *arguments, out=out, parent_tokens=retrieve_parent_token)
    if intermediate_states_buffer is not None:
        rows = None if intermediate_state_indices is None else intermediate_state_indices[: len(x)]
        advance(draft_states=intermediate_states_buffer, dst_state_batch_indices=rows)
    elif disable_state_update:
        advance(dst_state_batch_indices=x.new_full((len(x),), -1, dtype=torch.int32))
    if not disable_state_update:
        advance()


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: list[int],
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = PAD_SLOT_ID,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    output_split_size: int = 0,
    **kwargs: Any,
) -> Tensor:
    """x and the result are (dim, tokens)."""
    refuse(output_split_size=output_split_size)
    slots = without(cache_indices, pad_slot_id)
    return convolve_requests(x, weight, bias, conv_states, query_start_loc, slots, has_initial_state, activation)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int = PAD_SLOT_ID,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """For a tree it also writes `retrieve_parent_token`. The pool always ends as after a chain of all the tokens."""
    refuse(cache_seqlens=cache_seqlens)
    state = in_use(conv_state, weight, 1 if num_accept_tokens is None or x.ndim == 2 else x.shape[2])
    arguments = (x, state, weight, bias, activation_of(activation), None, without(conv_state_indices, pad_slot_id))
    advance = partial(conv.causal_conv1d_update, *arguments, num_accepted_tokens=num_accept_tokens)
    if intermediate_conv_window is None and retrieve_next_token is None:
        return advance()
    parents = None
    if retrieve_next_token is not None:
        if retrieve_next_sibling is None or retrieve_parent_token is None:
            raise ValueError("retrieve_next_token needs retrieve_next_sibling and retrieve_parent_token.")
        own = (slice(len(x)), slice(x.shape[2]))
        parents = retrieve_parent_token[own].copy_(_parents(retrieve_next_token[own], retrieve_next_sibling[own]))
    rows = None if intermediate_state_indices is None else intermediate_state_indices[: len(x)]
    if intermediate_conv_window is None:
        rows = x.new_full((len(x),), -1, dtype=torch.int32)
    y = advance(draft_states=intermediate_conv_window, dst_conv_state_indices=rows, parent_tokens=parents)
    advance()
    return y


def _parents(first_child: Tensor, next_sibling: Tensor) -> Tensor:
    """Return each token's parent, and 0 for the root. -1 stands for no child or sibling."""
    batch, count = first_child.shape
    token = torch.arange(count + 1, device=first_child.device).expand(batch, -1)  # the last takes what has no place
    parent = torch.zeros_like(token).scatter(1, first_child.long() % (count + 1), token)
    eldest = token.scatter(1, next_sibling.long() % (count + 1), token)
    for _ in range(count.bit_length()):  # by pointer jumping, from the sibling before to the first
        eldest = eldest.gather(1, eldest)
    return parent.gather(1, eldest)[:, :count]
