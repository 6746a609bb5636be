"""The scan's recurrence in float64, chunk by chunk, so that every token is affordable at any length.

The tests hold it to `scan.recurrence`. Each decay is summed from its own terms and nothing is subtracted, so a restart
(a log-decay of -inf) is exact, and the same code sums the terms' absolute values, or their squares.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def recurrence(
    log_decay: Tensor, d: Tensor, x: Tensor, B: Tensor, C: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """Return S @ C at every token, and the last S."""
    length, by_group = x.shape[1], (B.shape[2], -1)
    chunk = min(chunk, length)

    def chunks(values: Tensor) -> Tensor:
        """Return (chunk, batch, group, head in the group, token, channel). Tokens of zeros leave the state alone."""
        whole: Tensor = pad(values, (0, 0, 0, 0, 0, -length % chunk)) if length % chunk else values
        return torch.unflatten(whole.unflatten(2, by_group), 1, (-1, chunk)).permute(1, 0, 3, 4, 2, 5).contiguous()

    log_decay, stepped, B, C = map(chunks, (log_decay[..., None], d[..., None] * x, B, C))
    left = causal_decay(log_decay)
    from_start, to_end = log_decay.cumsum(-2).exp(), left[..., -1, :, None]
    states = [state.unflatten(1, by_group)]
    for added, kept in zip((to_end * stepped).mT @ B, from_start[..., -1:, :], strict=True):
        states.append(torch.addcmul(added, kept, states[-1]))
    y = torch.addcmul((left * (C @ B.mT)) @ stepped, from_start, C @ torch.stack(states[:-1]).mT)
    return y.permute(1, 0, 4, 2, 3, 5).reshape(len(x), -1, *x.shape[2:])[:, :length], states[-1].flatten(1, 2)


def causal_decay(log_decay: Tensor) -> Tensor:
    """From (..., token, 1) to [..., t, s] = the share of token s that is left at token t; zero for s > t."""
    return log_decay.expand(*log_decay.shape[:-1], log_decay.shape[-2]).tril(-1).cumsum(-2).exp().tril()


def state_after(log_decay: Tensor, d: Tensor, x: Tensor, B: Tensor, state: Tensor) -> Tensor:
    """Return the state after these tokens, as one sum instead of a scan."""
    from_here = from_the_end(log_decay, 1)
    share = pad(from_here[:, 1:], (0, 0, 0, 1)).exp() * d
    added = torch.einsum("btghp,btgn->bghpn", (share[..., None] * x).unflatten(2, (B.shape[2], -1)), B)
    return from_here[:, 0, :, None, None].exp() * state + added.flatten(1, 2)


def from_the_end(values: Tensor, axis: int) -> Tensor:
    """Return the sum of each element and all later ones."""
    return values.flip(axis).cumsum(axis).flip(axis)
