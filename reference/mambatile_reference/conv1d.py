"""The causal convolution and its decode step in float64. They share no code with the kernels, and they decide.

y[t] = activation(bias + sum over k of weight[k] * x[t - (width - 1) + k])
"""

from typing import Any

import torch
from torch import Tensor


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """The arguments are causal-conv1d's, and `final_states_out` is not written."""
    (batch, dim, length), width = x.shape, weight.shape[1]
    before = x.new_zeros(batch, dim, width - 1) if initial_states is None else initial_states
    row = torch.cat([before.double(), x.double()], 2)
    seen = _tokens_seen(seq_idx, width) if seq_idx is not None else row.new_full((1, 1, 1), width)
    y = row.new_zeros(x.shape) if bias is None else bias.double()[:, None].expand(x.shape)
    for back in range(width):
        earlier = row[..., width - 1 - back :][..., :length]
        y = y + weight.double()[:, -1 - back, None] * earlier.masked_fill(seen <= back, 0)
    y = y.masked_fill(seen == 0, 0)
    y = y * torch.sigmoid(y) if activation else y
    return (y, row[..., length:]) if return_final_states else y


def _tokens_seen(seq_idx: Tensor, width: int) -> Tensor:
    """(batch, 1, length): a token sees back to the start of its run of labels. The first run takes in the states."""
    token = torch.arange(seq_idx.shape[1], device=seq_idx.device)
    starts = torch.where((seq_idx != seq_idx.roll(1, 1)) & (token > 0), token, -width).cummax(1).values
    return (token - starts + 1).masked_fill(seq_idx < 0, 0)[:, None]


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, zero for padding, and a new pool. It goes token by token."""
    pool, tokens = conv_state.double().clone(), x.double().reshape(*x.shape[:2], -1)
    slots = torch.arange(len(x), device=x.device) if conv_state_indices is None else conv_state_indices.long()
    rows, y, kept = (slots >= 0).nonzero()[:, 0], torch.zeros_like(tokens), pool.shape[2]
    for t in range(tokens.shape[2]):
        new, end = tokens[rows, :, t], kept if cache_seqlens is None else cache_seqlens[rows].long() + t
        total = new * weight.double()[:, -1] + (0 if bias is None else bias.double())
        for back in range(1, weight.shape[1]):
            total = total + weight.double()[:, -1 - back] * pool[slots[rows], :, (end - back) % kept]
        y[rows, :, t] = total * torch.sigmoid(total) if activation else total
        if cache_seqlens is None:
            pool[slots[rows]] = torch.cat([pool[slots[rows]], new[..., None]], 2)[..., 1:]
        elif kept:
            pool[slots[rows], :, end % kept] = new
    return y.reshape(x.shape), pool
