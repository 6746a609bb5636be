"""The gradient of dt, and each chunk's part in those of A, dt_bias and D, from the sums that the other kernels left.

The log decay A * d[r] acts on whatever passes token r, so its gradient adds up four kinds of passage:

    da[r] = share[last] * carried              from the chunk's start to its end
          + sum over t >= r of share[t] * read[t]          from its start to a token
          + sum over s < r of weight[s] * written[s]       from a token to its end
          + sum over t >= r of into[t] - d[t] * out_of[t]  from a token before r to one that is not
    dd[r] = A * da[r]  +  2^(g[last] - g[r]) * written[r]  +  out_of[r]  +  own[r]

Nothing is divided by d, so a step of zero has its gradient too. One block takes one chunk of H heads.
"""

from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.activations import sigmoid, softplus
from mambatile.runtime.launch import Launch
from mambatile.ssd.backward.group_gradients import CARRIED, READ, WRITTEN
from mambatile.ssd.backward.pair_gradients import INTO, OUT_OF, OWN, SKIPPED
from mambatile.ssd.packing import counted, load_marks, running_sum
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.steps import LOG_DECAY, SHARE, STEP, WEIGHT, biased, weights
from mambatile.ssd.tiles import Bool, Int, cdiv, optional
from mambatile.ssd.workspace import Workspace

H = 4
OCCUPANCY = 4
OF_A, OF_BIAS, OF_D = range(3)
PARTS = ("A", "dt_bias", "D")


class Steps(NamedTuple):
    ddt: Tensor
    parts: Tensor  # [batch * chunk, OF_A to OF_D, head]


def through_activations(gradient: ct.Tile, step: ct.Tile, low: float, high: float, SOFTPLUS: bool) -> ct.Tile:
    """From d back to dt + dt_bias. As in mamba_ssm, a step that lies on a limit passes its gradient on."""
    if SOFTPLUS:
        gradient, step = gradient * sigmoid(step), softplus(step)
    return ct.where((step < low) | (step > high), 0.0, gradient)


def store_part(parts: ct.Array, row: int, line: int, heads: int, terms: ct.Tile) -> None:
    ct.store(parts, (row, line, heads), ct.sum(terms, axis=1)[None, None], allow_tma=False)


@ct.kernel
def step_gradients(
    dt: ct.Array, A: ct.Array, dt_bias: ct.Array, tokens: ct.Array, marks: ct.Array, pairs: ct.Array, sums: ct.Array,
    ddt: ct.Array, parts: ct.Array, low: float, high: float, chunks: int, L: Int, T: Int,
    BIAS: Bool, SOFTPLUS: Bool, SKIP: Bool, PACKED: Bool,
) -> None:  # fmt: skip
    head_tiles = ct.cdiv(dt.shape[2], H)
    row, heads = ct.bid(0) // head_tiles, ct.bid(0) % head_tiles
    batch, chunk = row // chunks, row % chunks
    r, head = ct.arange(L, dtype=ct.int32)[None, :], heads * H + ct.arange(H, dtype=ct.int32)[:, None]
    token = chunk * L + r
    is_real = token < dt.shape[1]

    into = out_of = read = written = written_before = carried = ct.zeros((H, L), ct.float32)
    for other in range(L // T):  # a tile without pairs has left nothing
        into = into + ct.gather(pairs, (row, head, INTO, other, r), mask=is_real & (other <= r // T))
        has_pairs = (other >= r // T) & (chunk * L + other * T < dt.shape[1])
        out_of = out_of + ct.gather(pairs, (row, head, OUT_OF, other, r), mask=has_pairs)
    own = ct.gather(pairs, (row, head, OWN, r // T, r), mask=is_real)
    for n in range(sums.shape[2]):
        read = read + ct.gather(sums, (row, head, n, READ, r))
        written = written + ct.gather(sums, (row, head, n, WRITTEN, r))
        # Taking a token's own term out of the running sum afterwards would leave its rounding error there.
        written_before = written_before + ct.gather(sums, (row, head, n, WRITTEN, r - 1))
        carried = carried + ct.gather(sums, (row, head, n, CARRIED, r))

    g, step = ct.gather(tokens, (batch, head, LOG_DECAY, token)), ct.gather(tokens, (batch, head, STEP, token))
    share, weight_before = (
        ct.gather(tokens, (batch, head, SHARE, token)),
        ct.gather(tokens, (batch, head, WEIGHT, token - 1)),
    )
    sequence, carry = load_marks(marks, row, L, 0) if PACKED else None, ct.extract(share, (0, L - 1), (H, 1))
    da = counted(carry * ct.sum(carried, axis=1, keepdims=True), carry, PACKED)
    da = da + running_sum(counted(share * read, share, PACKED) + (into - step * out_of), sequence, True)
    # The token before a chunk's first is another chunk's.
    weight_before = ct.where(r > 0, weight_before, 0.0) if PACKED else weight_before
    da = da + ct.cumsum(counted(weight_before * written_before, weight_before, PACKED), axis=1)
    left = weights(1.0, g, sequence, L, H)
    dd = ct.gather(A, head).astype(ct.float32) * da + counted(left * written, left, PACKED) + out_of + own

    dd = through_activations(dd, biased(dt, dt_bias, batch, token, head, BIAS), low, high, SOFTPLUS)
    ct.scatter(ddt, (batch, token, head), dd.astype(ddt.dtype))
    store_part(parts, row, OF_A, heads, da * step)
    store_part(parts, row, OF_BIAS, heads, ct.where(is_real, dd, 0.0))
    skipped = ct.gather(pairs, (row, head, SKIPPED, r // T, r), mask=is_real) if SKIP else ct.zeros((H, L), ct.float32)
    store_part(parts, row, OF_D, heads, skipped)


def allocate(problem: ScanProblem, work: Workspace, ddt: Tensor) -> Steps:
    dt, shape = problem.dt, problem.shape
    parts = dt.new_empty((shape.batch * work.chunks, 3, shape.heads), dtype=torch.float32)
    return Steps(ddt, parts)


def launch(problem: ScanProblem, work: Workspace, pair_sums: Tensor, group_sums: Tensor, steps: Steps) -> Launch:
    shape, D = problem.shape, problem.D
    inputs = (
        problem.dt,
        problem.A,
        optional(problem.dt_bias),
        work.tokens,
        optional(work.marks),
        pair_sums,
        group_sums,
    )
    sizes = (work.chunks, work.chunk, work.chunk // pair_sums.shape[3])
    options = (problem.dt_bias is not None, bool(problem.dt_softplus), D is not None and D.ndim == 1)
    arguments = (*inputs, *steps, *map(float, problem.dt_limit), *sizes, *options, work.marks is not None)
    return Launch(step_gradients, (shape.batch * work.chunks * cdiv(shape.heads, H),), arguments, OCCUPANCY)
