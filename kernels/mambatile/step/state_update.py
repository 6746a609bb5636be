"""The decode step's kernel:

    d = softplus(dt + dt_bias)
    S = exp(A * d) * S + outer(d * x, B)
    y = (S @ C + D * x) * silu(z)

One block takes P channels of one head of one row. The state crosses memory once each way, and no load waits for
another, but the state's for its slot.
"""

import math
from dataclasses import dataclass

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.activations import LOG2E, silu, softplus
from mambatile.runtime.arguments import next_power_of_2
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import ABSENT, Bool, Int, columns, read, vector_size, write
from mambatile.step.problem import Shape, StepProblem

NO_SKIP, SKIP_PER_HEAD, SKIP_PER_CHANNEL = range(3)


@dataclass(frozen=True)
class Config:
    channels: int  # per block
    occupancy: int | None = None
    warps: int | None = None


@ct.kernel
def state_update(
    state: ct.Array, x: ct.Array, dt: ct.Array, A: ct.Array, B: ct.Array, C: ct.Array, D: ct.Array, z: ct.Array,
    dt_bias: ct.Array, slots: ct.Array, y: ct.Array, HEADS: Int, PER_GROUP: Int, PARTS: Int, P: Int, N: Int, V: Int,
    RAGGED: Bool, TIED: Bool, SKIP: Int, GATE: Bool, BIAS: Bool, SOFTPLUS: Bool, INDEXED: Bool,
) -> None:  # fmt: skip
    row, head = ct.bid(0) // (HEADS * PARTS), ct.bid(0) // PARTS % HEADS
    p, n = ct.bid(0) % PARTS * P + ct.arange(P, dtype=ct.int32)[:, None], columns((P, N), V)
    slot = row
    if INDEXED:
        slot = ct.gather(slots, row, check_bounds=False)
        if (slot < 0) | (slot >= state.shape[0]):
            write(y, (row, head, p), ct.where(slot < 0, 0.0, math.nan), RAGGED)
            return

    old = read(state, (slot, head, p, n), RAGGED)
    own_p, own_n = (0, 0) if TIED else (p, n)
    step, rate = read(dt, (row, head, own_p), RAGGED), read(A, (head, own_p, own_n), RAGGED)
    into, out_of = read(B, (row, head // PER_GROUP, n), RAGGED), read(C, (row, head // PER_GROUP, n), RAGGED)
    value = read(x, (row, head, p), RAGGED)
    if SKIP != NO_SKIP:
        skip = read(D, (head, 0 if SKIP == SKIP_PER_HEAD else p), RAGGED)
    if GATE:
        gate = read(z, (row, head, p), RAGGED)
    if BIAS:
        step = step + read(dt_bias, (head, own_p), RAGGED)
    if SOFTPLUS:
        step = softplus(step)

    new = ct.exp2(rate * LOG2E * step, flush_to_zero=True) * old + step * value * into
    write(state, (slot, head, p, n), new, RAGGED)
    out = ct.sum(new * out_of, 1, keepdims=True)
    if SKIP != NO_SKIP:
        out = out + skip * value
    if GATE:
        out = out * silu(gate)
    write(y, (row, head, p), out, RAGGED)


def launch(problem: StepProblem, y: Tensor, shape: Shape, config: Config) -> Launch:
    state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, slots = problem
    batch, heads, headdim, dstate, _, tied = shape
    P, N = config.channels, next_power_of_2(dstate)
    parts, ragged = -(-headdim // P), headdim % P > 0 or dstate < N
    optional = [ABSENT if tensor is None else tensor for tensor in (D, z, dt_bias, slots)]
    sizes = (heads, heads // B.shape[1], parts, P, N, vector_size(state, B, C, None if tied else A))
    skip = NO_SKIP if D is None else SKIP_PER_CHANNEL if D.stride()[1] else SKIP_PER_HEAD
    options = (ragged, tied, skip, z is not None, dt_bias is not None, bool(dt_softplus), slots is not None)
    arguments = (state, x, dt, A, B, C, *optional, y, *sizes, *options)
    return Launch(state_update, (batch * heads * parts,), arguments, config.occupancy, config.warps)
