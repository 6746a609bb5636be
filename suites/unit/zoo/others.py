"""Sound scans that share little with plain.py: other orders of the same sums."""

import itertools
import math

import torch
import torch.nn.functional as F

from mambatile_suites.testing import supports


def by_sequence(scan, dtype):
    """Runs `scan(x, d, a, B, C, state) -> (y, state)` on each sequence alone. a is A * d, and heads come first."""

    def forward(x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, **more):
        batch, length, heads, headdim = x.shape
        d = dt.to(dtype) + (0 if dt_bias is None else dt_bias.to(dtype))
        d = (F.softplus(d) if more.get("dt_softplus") else d).clamp(*more.get("dt_limit", (0, math.inf)))
        B, C = (each.to(dtype).repeat_interleave(heads // B.shape[2], dim=2) for each in (B, C))
        xs = x.to(dtype)  # once: each cast rounds its share of x's gradient, and a share can overflow float16
        zero = torch.zeros(heads, headdim, B.shape[3], dtype=dtype)
        rows, finals, by_end = [], [], {}
        for row in range(batch):
            labels, pieces, begin = [0] * length if seq_idx is None else seq_idx[row].tolist(), [], 0
            for label, run in itertools.groupby(labels):
                end = begin + len(list(run))
                state = initial_states[row].to(dtype) if initial_states is not None and label == 0 else zero
                y, by_end[end] = scan(*(each[row, begin:end].transpose(0, 1) for each in (xs, d, d * A, B, C)), state)
                pieces.append(y.transpose(0, 1))
                begin = end
            rows.append(torch.cat(pieces))
            finals.append(by_end[length])
        y = torch.stack(rows) + (0 if D is None else xs * D.reshape(heads, -1))
        result = [(y if z is None else y * F.silu(z.to(dtype))).to(x.dtype)]
        result += [torch.stack(finals).float()] * more.get("return_final_states", False)
        if more.get("return_varlen_states"):
            spans = itertools.pairwise(more["cu_seqlens"].tolist())
            result.append(torch.stack([by_end[end] if begin < end else zero for begin, end in spans]).to(x.dtype))
        return tuple(result) if len(result) > 1 else result[0]

    return forward


def _token_by_token(x, d, a, B, C, state):
    y = []
    for t in range(x.shape[1]):
        state = a[:, t, None, None].exp() * state + (d[:, t, None] * x[:, t])[..., None] * B[:, t, None]
        y.append((state * C[:, t, None]).sum(-1))
    return torch.stack(y, 1), state


def _as_attention(x, d, a, B, C, state):
    """One running sum over the whole sequence."""
    g = a.cumsum(1)
    left = (g[:, :, None] - g[:, None, :]).tril().exp().tril()
    y = (C @ B.mT * left) @ (x * d[..., None]) + g.exp()[..., None] * (C @ state.mT)
    return y, g[:, -1, None, None].exp() * state + (x * (left[:, -1] * d)[..., None]).mT @ B


def _by_halves(x, d, a, B, C, state):
    """Each half from a state of zero, and the first one's state added to the second afterwards."""
    if x.shape[1] <= 40:
        return _as_attention(x, d, a, B, C, state)
    half = x.shape[1] // 2
    first, middle = _by_halves(*(each[:, :half] for each in (x, d, a, B, C)), state)
    second, end = _by_halves(*(each[:, half:] for each in (x, d, a, B, C)), torch.zeros_like(state))
    left = a[:, half:].cumsum(1).exp()[..., None]
    return torch.cat([first, second + (left * C[:, half:]) @ middle.mT], 1), end + left[:, -1:] * middle


OTHERS = {
    "token_by_token": by_sequence(_token_by_token, torch.float32),
    "token_by_token_in_float64": by_sequence(_token_by_token, torch.float64),
    "as_attention": supports(length=range(1, 8201))(by_sequence(_as_attention, torch.float32)),  # for its memory
    "by_halves": by_sequence(_by_halves, torch.float32),
}
