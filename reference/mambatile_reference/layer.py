"""A Mamba-2 layer after its input projection in float64, from the references of its parts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu
from torch.utils.checkpoint import checkpoint

from mambatile_reference import chunked, scan
from mambatile_reference.conv1d import convolution
from mambatile_reference.norm import norm

CHUNK = 64
LARGE = 2**24  # elements of the projection. Past this, autograd holds one batch row's intermediates at a time.


def layer(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
    rounded: Callable[[int, Tensor], Tensor] = lambda stage, value: value,
) -> Any:
    """The arguments are mamba_ssm's; chunk_size and state_dtype are ignored.

    `rounded` gets each value that passes from one part to the next, with its number.
    """
    heads, convolved = len(A), len(conv1d_weight)
    dim = heads * (headdim or D.shape[1])
    mlp = (zxbcdt.shape[2] - dim - convolved - heads) // 2

    def rows(projection: Tensor, state: Tensor | None, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        z0, x0, z, xBC, dt = projection.double().split_with_sizes([mlp, mlp, dim, convolved, heads], 2)
        xBC = rounded(0, convolution(xBC.mT, conv1d_weight, conv1d_bias, labels, activation=activation).mT)
        x, (B, C) = xBC[..., :dim].unflatten(2, (heads, -1)), xBC[..., dim:].unflatten(2, (2, ngroups, -1)).unbind(2)
        d = scan.steps(dt, dt_bias, True, dt_limit)
        first = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if state is None else state.double()
        y, last = chunked.recurrence(scan.log_decays(d, A, labels), d, x, B, C, first, CHUNK)
        y = rounded(1, (y + D.double().reshape(heads, -1) * x).flatten(2))
        if rmsnorm_weight is None:
            y = y * silu(z)
        else:
            y = norm(y, rmsnorm_weight, None, z, rmsnorm_eps, dim // ngroups, norm_before_gate)
        y = torch.cat([silu(z0) * x0, y], 2)
        if outproj_weight is not None:
            y = linear(rounded(2, y), outproj_weight.double(), None if outproj_bias is None else outproj_bias.double())
        return y, last

    given = (zxbcdt, initial_states, seq_idx)
    if zxbcdt.numel() <= LARGE:
        out, states = rows(*given)
    else:
        each_row = zip(*([None] * len(zxbcdt) if each is None else each.split(1) for each in given), strict=True)
        found = [checkpoint(rows, *one, use_reentrant=False, preserve_rng_state=False) for one in each_row]
        out, states = map(torch.cat, zip(*found, strict=True))
    return (out, states) if return_final_states else out
