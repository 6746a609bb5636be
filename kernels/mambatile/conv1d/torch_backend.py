"""The convolution's `torch` backend: float32 PyTorch, on any device.

Only `Requests` and `Drafts` make it wait for the GPU.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from mambatile.conv1d.problem import ConvProblem, UpdateProblem, VarlenProblem, is_channel_last, new_like
from mambatile.runtime.drafts import PLAIN
from mambatile.runtime.pools import write_slots


def forward(problem: ConvProblem) -> tuple[Tensor, Tensor | None]:
    x, weight, bias, seq_idx, initial, return_final_states, has_silu = problem
    length, width = x.shape[2], weight.shape[1]
    before = x.new_zeros(*x.shape[:2], width - 1) if initial is None else initial
    row = (
        torch.cat([before.float().mT, x.float().mT], 1).mT if is_channel_last(x) else torch.cat([before.float(), x], 2)
    )
    y = _laid_out(_convolved(row, weight, bias, seq_idx, has_silu), x)
    if not return_final_states:
        return y, None
    return y, row[..., length:].mT.to(x.dtype, memory_format=torch.contiguous_format, copy=True).mT


@torch.no_grad()
def prefill(problem: VarlenProblem) -> Tensor:
    x, weight, bias, has_silu, requests, out = problem
    y, pool = x.new_zeros(x.shape), requests.states
    kept = pool.shape[2]
    for _, begin, end, slot, has_state, checkpoints in requests.listed(len(x)):
        before = pool[slot] if has_state and 0 <= slot < len(pool) else pool.new_zeros(pool.shape[1:])
        row = torch.cat([before.float(), x[begin:end].T.float()], 1) + (math.nan if slot >= len(pool) else 0)
        y[begin:end] = _convolved(row[None, :, kept - weight.shape[1] + 1 :], weight, bias, None, has_silu)[0].T
        for token, place in [*checkpoints, *[(end - 1, slot)] * (0 <= slot < len(pool))]:
            pool[place] = row[:, token + 1 - begin :][:, :kept]
    return y if out is None else out.copy_(y)


@torch.no_grad()
def advance(problem: UpdateProblem) -> Tensor:
    if problem.drafts is not PLAIN:
        return _request_by_request(problem)
    y = _at_once(problem)
    return y if problem.out is None else problem.out.copy_(y)


def _request_by_request(problem: UpdateProblem) -> Tensor:
    state, given, weight, bias, has_silu, _, indices, out, drafts = problem
    result, width = new_like(given).zero_() if out is None else out, weight.shape[1]
    x, y = (given.float().clone(), result) if given.ndim == 2 else (given.mT.float().clone(), result.mT)
    for request in drafts.listed(indices, state, len(x), problem.tokens, problem.room):
        kept, start = (width - 1, request.accepted - 1) if problem.is_window else (state.shape[2], 0)
        if not 0 <= request.slot < len(state) or start + kept > state.shape[2]:
            for at in request.tokens:
                y[at] = 0 if request.slot < 0 else math.nan
            continue
        seen = {-1: state[request.slot, :, start : start + kept].float()}
        for t, (at, parent) in enumerate(zip(request.tokens, request.parents, strict=True)):
            seen[t] = torch.cat([seen[parent], x[at][:, None]], 1)
            y[at] = _convolved(seen[t][None, :, -width:], weight, bias, None, has_silu)[0, :, 0]
        for t, place in request.stores:
            if place is None:
                y[request.tokens[t]] = math.nan
            elif problem.is_window:
                place[:, : kept + t] = seen[t][:, 1:]
            else:
                place.copy_(seen[t][:, seen[t].shape[1] - kept :])
    return result


def _at_once(problem: UpdateProblem) -> Tensor:
    state, given, weight, bias, has_silu, cached, indices, *_ = problem
    x = given[..., None] if given.ndim == 2 else given
    if not (x.numel() and len(state)):
        return _unserved(new_like(given).zero_(), indices, len(state))
    slots = torch.arange(len(x), device=x.device) if indices is None else indices
    old, kept, length = state[slots.clamp(0, len(state) - 1)], state.shape[2], x.shape[2]

    def rotated(tokens: Tensor, sign: int, more: int) -> Tensor:
        if cached is None or not kept:
            return tokens
        places = torch.arange(kept, device=x.device) + sign * (cached.long()[:, None, None] + more)
        return tokens.gather(2, (places % kept).expand_as(tokens))

    row = torch.cat([rotated(old, 1, 0).float(), x.float()], 2)
    y = _convolved(row[..., kept - weight.shape[1] + 1 :], weight, bias, None, has_silu)
    write_slots(state, slots, rotated(row[..., length:], -1, length))
    return _unserved(new_like(given).copy_(y.reshape(given.shape)), indices, len(state))


def _convolved(row: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, has_silu: bool) -> Tensor:
    """`row` has width - 1 tokens before those that get an output."""
    width, taps = weight.shape[1], weight.float()[:, :, None]
    length = row.shape[2] - width + 1
    if seq_idx is not None:
        restarts = pad(seq_idx.diff(dim=1) != 0, (width, 0))[:, None].cumsum(2)
        sequence, is_real = restarts[..., width - 1 : width - 1 + length], seq_idx[:, None] >= 0
    y = 0.0 if bias is None else bias.float()[:, None]
    for k in range(width):
        seen = row[..., k : k + length]
        if seq_idx is not None:  # selected and not multiplied, so that no NaN crosses to another sequence
            seen = torch.where(is_real & (restarts[..., k : k + length] == sequence), seen, 0)
        y = y + seen * taps[:, k]
    assert isinstance(y, Tensor)
    y = y if seq_idx is None else torch.where(is_real, y, 0)
    return silu(y) if has_silu else y


def _laid_out(y: Tensor, x: Tensor) -> Tensor:
    return y.to(x.dtype).mT.contiguous().mT if is_channel_last(x) else y.to(x.dtype).contiguous()


def _unserved(y: Tensor, indices: Tensor | None, slots: int) -> Tensor:
    """Padding gives zeros, and an index past the last slot NaN."""
    if indices is None:
        return y
    rows = indices.view(-1, *[1] * (y.ndim - 1))
    return y.masked_fill_(rows < 0, 0).masked_fill_(rows >= slots, math.nan)
