"""A sound scan with a backward pass of its own. The zoo's other animals with one are edits of this file's text."""

import math

import torch
import torch.nn.functional as F

from zoo.plain import InOrder, as_if_dense, truncated  # noqa: F401

kept = {}  # for edits that remember something from call to call


def operand(tensor, like):
    return tensor


def by_head(tensor, heads):
    """(batch, head, token, channel), in float32."""
    return tensor.float().repeat_interleave(heads // tensor.shape[2], 2).transpose(1, 2)


def chunks(x, dt, A, B, C, size, dt_bias, initial_states, seq_idx, dt_softplus, dt_limit):
    batch, length, heads, headdim = x.shape
    raw = dt.float() + (0 if dt_bias is None else dt_bias.float())
    free = F.softplus(raw) if dt_softplus else raw
    d = free.clamp(*dt_limit)
    labels = torch.zeros(batch, length, dtype=torch.long) if seq_idx is None else seq_idx.long()
    state = torch.zeros(batch, heads, headdim, B.shape[3]) if initial_states is None else initial_states.float()
    owner, found = torch.zeros(batch, 1, dtype=torch.long), []
    for start in range(0, length, size):
        part = slice(start, start + size)
        xc, Bc, Cc, dc = (by_head(each[:, part], heads) for each in (x, B, C, d[..., None]))
        g, label = (dc * A.float()[:, None, None]).cumsum(2), labels[:, part]
        visible = (label[:, :, None] == label[:, None, :]).tril()[:, None]
        left = (g - g.mT).masked_fill(~visible, -math.inf).exp()
        carried = g.exp() * (label == owner)[:, None, :, None]
        scores = operand(Cc, x) @ operand(Bc, x).mT
        read = carried * (operand(Cc, x) @ operand(state, x).mT)
        y = read + operand(scores * left * dc.mT, x) @ operand(xc, x)
        found.append((part, xc, Bc, Cc, dc, g, left, carried, scores, read, y, state))
        state = carried[:, :, -1:] * state + operand(xc * dc * left[:, :, -1, :, None], x).mT @ operand(Bc, x)
        owner = label[:, -1:]
    return raw, free, d, found, torch.cat([each[-2] for each in found], 2).transpose(1, 2), state


def from_the_end(values):
    return values.flip(2).cumsum(2).flip(2)


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, size, dt_softplus, dt_limit):
        *_, y, final = chunks(x, dt, A, B, C, size, dt_bias, initial_states, seq_idx, dt_softplus, dt_limit)
        y = y if D is None else y + x.float() * D.float().reshape(len(A), -1)
        ctx.save_for_backward(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx)
        ctx.options, ctx.ungated = (size, dt_softplus, dt_limit), y
        return (y.clone() if z is None else y * F.silu(z.float())).to(x.dtype), final

    @staticmethod
    def backward(ctx, dout, dfinal):
        x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx = ctx.saved_tensors
        (size, dt_softplus, dt_limit), ungated = ctx.options, ctx.ungated
        heads, groups = x.shape[2], B.shape[2]
        raw, free, d, found, _, _ = chunks(
            x, dt, A, B, C, size, dt_bias, initial_states, seq_idx, dt_softplus, dt_limit
        )
        dy, dz, dD = dout.float(), None, None
        if z is not None:
            opened = torch.sigmoid(z.float())
            dz = dy * ungated * opened * (1 + z.float() * (1 - opened))
            dy = dy * z.float() * opened
        dy = operand(dy, x)
        skip = torch.zeros(heads, 1) if D is None else D.float().reshape(heads, -1)

        dx, dd, da = torch.empty(x.shape), torch.empty(dt.shape), torch.empty(dt.shape)
        dBs, dCs = (torch.empty(*dt.shape, B.shape[3]) for _ in "BC")
        H = dfinal
        for part, xc, Bc, Cc, dc, g, left, carried, scores, read, y, S in reversed(found):  # noqa: B007
            u, to_end, whole = by_head(dy[:, part], heads), left[:, :, -1, :, None], carried[:, :, -1:]
            dots = operand(u, x) @ operand(xc, x).mT
            dscores = operand(dots * left * dc.mT, x)
            written = to_end * (operand(Bc, x) @ operand(H, x).mT)
            HB = written + operand(scores * left, x).mT @ operand(u, x)
            dB = dscores.mT @ operand(Cc, x) + dc * to_end * (operand(xc, x) @ operand(H, x))
            dC = dscores @ operand(Bc, x) + carried * (operand(u, x) @ operand(S, x))
            direct = (xc * HB).sum(3)

            pairs = dots * scores * left * dc.mT
            within = from_the_end(pairs.sum(3) - pairs.sum(2))
            reads = from_the_end((u * read).sum(3))
            writes = F.pad((dc * xc * written).sum(3).cumsum(2), (1, -1))
            through = (whole * operand(H, x) * operand(S, x)).sum((2, 3))[..., None]
            decay = within + reads + writes + through

            for whole_row, values in zip((dx, dBs, dCs, dd, da), (dc * HB, dB, dC, direct, decay), strict=True):
                whole_row[:, part] = values.transpose(1, 2)
            H = whole * H + operand(u * carried, x).mT @ operand(Cc, x)

        if D is not None:
            dx = dx + dy * skip
            dD = (dy * x.float()).sum((0, 1))
            dD = dD.sum(1) if D.ndim == 1 else dD
        dstep = dd + A.float() * da
        ddt = torch.where((free < dt_limit[0]) | (free > dt_limit[1]), 0, dstep)
        ddt = ddt * torch.sigmoid(raw) if dt_softplus else ddt
        dA = (da * d).sum((0, 1))
        dbias = None if dt_bias is None else ddt.sum((0, 1))
        dB, dC = (each.unflatten(2, (groups, -1)).sum(3) for each in (dBs, dCs))
        dinitial = None if initial_states is None else H.clone()
        return dx, ddt, dA, dB, dC, dD, dz, dbias, dinitial, None, None, None, None


def forward(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, math.inf), return_final_states=False, return_varlen_states=False,
):  # fmt: skip
    if return_varlen_states:
        raise NotImplementedError("It has no states of sequences.")
    size = chunk_size
    out, final = Scan.apply(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, size, dt_softplus, dt_limit)
    return (out, final) if return_final_states else out
