"""A sound chunked scan in plain PyTorch. The zoo's animals are edits of this file's text."""

import itertools
import math

import torch
import torch.nn.functional as F

kept = {}  # for edits that remember something from call to call


def operand(tensor, like):
    return tensor


def truncated(tensor):
    lost = tensor.detach() - (tensor.detach().contiguous().view(torch.int32) & -(2**13)).view(torch.float32)
    return tensor - lost


class InOrder(torch.autograd.Function):
    """A running sum that adds token after token in float32, both ways. On a CPU, PyTorch's own adds in float64."""

    @staticmethod
    def forward(ctx, terms, axis):
        ctx.axis = axis
        return torch.from_numpy(terms.detach().numpy().cumsum(axis))

    @staticmethod
    def backward(ctx, gradient):
        return InOrder.apply(gradient.flip(ctx.axis), ctx.axis).flip(ctx.axis), None


def as_if_dense(tensor):
    """What a kernel reads if it ignores the strides."""
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    flat = tensor.as_strided((room,), (1,))
    return flat[torch.arange(tensor.numel()) % room].view(tensor.shape)


def forward(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, math.inf), return_final_states=False, return_varlen_states=False,
):  # fmt: skip
    batch, length, heads, headdim = x.shape
    groups, dstate = B.shape[2:]
    size = chunk_size
    d = dt.float()
    if dt_bias is not None:
        d = d + dt_bias.float()
    if dt_softplus:
        d = F.softplus(d)
    d = d.clamp(*dt_limit)
    rate = A.float()
    group = torch.arange(heads) // (heads // groups)
    xs, Bs, Cs = x.float(), B.float()[:, :, group], C.float()[:, :, group]
    labels = torch.zeros(batch, length, dtype=torch.long) if seq_idx is None else seq_idx.long()
    state = torch.zeros(batch, heads, headdim, dstate) if initial_states is None else initial_states.float()
    owner = torch.zeros(batch, dtype=torch.long)
    spans = list(itertools.pairwise(cu_seqlens.tolist())) if return_varlen_states else []
    ends = torch.zeros(len(spans), heads, headdim, dstate)
    y = torch.empty(x.shape)

    for start in range(0, length, size):
        part = slice(start, start + size)
        xc, Bc, Cc, dc, label = xs[:, part], Bs[:, part], Cs[:, part], d[:, part].mT, labels[:, part]
        count = xc.shape[1]
        g = (dc * rate[:, None]).cumsum(-1)
        visible = (label[:, :, None] == label[:, None, :]).tril()[:, None]
        left = (g[..., :, None] - g[..., None, :]).masked_fill(~visible, -math.inf).exp()
        carried = g.exp() * (label == owner[:, None])[:, None]
        scores = torch.einsum("bthn,bshn->bhts", operand(Cc, x), operand(Bc, x))
        mixing = scores * left * dc[:, :, None, :]
        within = torch.einsum("bhts,bshp->bthp", operand(mixing, x), operand(xc, x))
        across = torch.einsum("bthn,bhpn->bthp", operand(Cc, x), operand(state, x)) * carried.mT[..., None]
        y[:, part] = within + across

        def after(t, state=state, left=left, carried=carried, xc=xc, Bc=Bc, dc=dc):
            weighted = Bc * (left[:, :, t] * dc).mT[..., None]
            added = torch.einsum("bshp,bshn->bhpn", operand(xc, x), operand(weighted, x))
            return state * carried[:, :, t, None, None] + added

        for index, (begin, end) in enumerate(spans):
            if begin < end and start < end <= start + count:
                ends[index] = after(end - 1 - start)[0]
        state = after(count - 1)
        owner = label[:, -1]

    if D is not None:
        y = y + xs * D.float().reshape(heads, -1)
    if z is not None:
        y = y * F.silu(z.float())
    out, final = y.to(x.dtype), state
    states = [final] * return_final_states + [ends.to(x.dtype)] * return_varlen_states
    return (out, *states) if states else out
