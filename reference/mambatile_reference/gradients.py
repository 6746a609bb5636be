"""The backward pass of the scan's recurrence in float64, chunk by chunk, so that it is affordable at any length.

With S the state, and H the loss's gradient by it:

    S[t] = exp(log_decay[t]) S[t - 1] + d[t] outer(x[t], B[t])          y[t] = S[t] C[t]
    H[t] = exp(log_decay[t + 1]) H[t + 1] + outer(dy[t], C[t])

    dx[t] = d[t] H[t] B[t]       dB[t] = d[t] x[t] H[t]       dC[t] = dy[t] S[t]
    dd[t] = x[t] H[t] B[t]       dlog_decay[t] = exp(log_decay[t]) sum(H[t] * S[t - 1])

Nothing is subtracted, so the same code sums the terms' absolute values, or their squares.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from mambatile_reference.chunked import causal_decay, from_the_end, state_after


class Terms(NamedTuple):
    """Of some tokens, in the shapes of the scan's arguments."""

    log_decay: Tensor
    d: Tensor
    x: Tensor
    B: Tensor
    C: Tensor
    dy: Tensor


class Backward(NamedTuple):
    """Of the same tokens. dd is the gradient by d with log_decay held fixed."""

    y: Tensor
    dx: Tensor
    dB: Tensor
    dC: Tensor
    dd: Tensor
    dlog_decay: Tensor
    dstate: Tensor  # by the state before the first of them


def backward(
    terms: Callable[[slice], Terms], chunks: Sequence[slice], state: Tensor, dfinal: Tensor
) -> Iterator[tuple[slice, Backward]]:
    """Each chunk's gradients, the last chunk's first."""
    states, dstate = [state], dfinal
    for tokens in chunks[:-1]:
        states.append(state_after(*terms(tokens)[:4], states[-1]))
    for tokens in reversed(chunks):
        found = _chunk(terms(tokens), states.pop(), dstate)
        dstate = found.dstate
        yield tokens, found


def _chunk(terms: Terms, state: Tensor, dstate: Tensor) -> Backward:
    """Here tensors are (batch, group, head in the group, rows, columns). Token t reads what token s wrote."""
    by_group = (terms.B.shape[2], -1)
    log_decay, d, x, B, C, dy = (
        each.reshape(*each.shape[:3], -1).movedim(1, 2).unflatten(1, by_group) for each in terms
    )
    S, H = state.unflatten(1, by_group), dstate.unflatten(1, by_group)

    left = causal_decay(log_decay)
    from_start, to_end = log_decay.cumsum(-2).exp(), left[..., -1, :, None]
    whole = from_start[..., -1:, :]
    mixing, dmixing = left * (C @ B.mT), (dy @ x.mT) * d.mT
    dscores = (left * dmixing).sum(2, keepdim=True)
    read, written = from_start * (C @ S.mT), to_end * (B @ H.mT)
    HB = written + mixing.mT @ dy

    # A token's decay acts on each path that starts before it and ends at it or later.
    dlog_decay = (
        _before(mixing * dmixing, -1).tril().sum(-2)[..., None]
        + from_the_end((dy * read).sum(-1, keepdim=True), -2)
        + _before(d * (x * written).sum(-1, keepdim=True), -2)
        + whole * (H * S).sum((-2, -1), keepdim=True)
    )
    y, dx, dB, dC, dd, dlog_decay = (
        each.flatten(1, 2).movedim(2, 1)
        for each in (
            read + mixing @ (d * x),
            d * HB,
            dscores.mT @ C + ((d * to_end * x) @ H).sum(2, keepdim=True),
            dscores @ B + ((from_start * dy) @ S).sum(2, keepdim=True),
            (x * HB).sum(-1),
            dlog_decay[..., 0],
        )
    )
    return Backward(y, dx, dB, dC, dd, dlog_decay, (whole * H + (from_start * dy).mT @ C).flatten(1, 2))


def _before(values: Tensor, axis: int) -> Tensor:
    """The sum of the earlier elements alone."""
    sums = values.cumsum(axis).roll(1, axis)
    sums.select(axis, 0).zero_()
    return sums
