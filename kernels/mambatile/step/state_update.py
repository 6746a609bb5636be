"""The decode step's kernel. For each of a request's tokens:

    d = softplus(dt + dt_bias)
    S = exp(A * d) * S + outer(d * x, B)
    y = (S @ C + D * x) * silu(z)

One block takes P channels of one head of one request. The state is read once, and stays in float32 from token to token.
No load waits for another, but the state's for its slot. In a tree, a token that does not follow its parent gets the
parent's state anew from its ancestors, so that no rounded copy is read back.
"""

import math
from dataclasses import dataclass

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime import draft_slots
from mambatile.runtime.activations import LOG2E, silu, softplus
from mambatile.runtime.arguments import next_power_of_2
from mambatile.runtime.draft_slots import BUFFERED, PACKED, TREE, Routes, destination_of, has, parent_of
from mambatile.runtime.launch import Launch
from mambatile.runtime.requests import is_in
from mambatile.runtime.streaming import ABSENT, Bool, Int, columns, read, vector_size, write
from mambatile.step.problem import Shape, StepProblem

NO_SKIP, SKIP_PER_HEAD, SKIP_PER_CHANNEL = range(3)
Place = tuple[int, int, int, int, ct.Tile, ct.Tile]  # the request's row and first token; head, group, p, n
Head = tuple[ct.Tile, ct.Tile | None, ct.Tile | None]  # A, dt_bias, D
Token = tuple[ct.Tile, ct.Tile, ct.Tile, ct.Tile, ct.Tile | None]  # d, x, B, C, z


@dataclass(frozen=True)
class Config:
    channels: int  # per block
    occupancy: int | None = None
    warps: int | None = None


def at_token(array: ct.Array, place: Place, t: int) -> tuple[int, ...]:
    return (place[1] + t,) if array.ndim == 3 else (place[0], t)


def token_at(
    arrays: tuple[ct.Array, ...], place: Place, t: int, bias: ct.Tile | None, options: tuple[bool, ...]
) -> Token:
    (x, dt, B, C, z), (_, _, head, group, p, n), (RAGGED, TIED, GATE, SOFTPLUS) = arrays, place, options
    at = at_token(x, place, t)
    step = read(dt, (*at, head, 0 if TIED else p), RAGGED)
    into, out_of = read(B, (*at, group, n), RAGGED), read(C, (*at, group, n), RAGGED)
    value, gate = read(x, (*at, head, p), RAGGED), read(z, (*at, head, p), RAGGED) if GATE else None
    step = step if bias is None else step + bias
    return softplus(step) if SOFTPLUS else step, value, into, out_of, gate


def decay_of(token: Token, rate: ct.Tile) -> ct.Tile:
    return ct.exp2(rate * LOG2E * token[0], flush_to_zero=True)


def advanced(
    old: ct.Tile, token: Token, own: Head, results: tuple[ct.Array, ct.Array], routes: Routes, place: Place,
    position: tuple[int, bool, int], RAGGED: bool,
) -> ct.Tile:  # fmt: skip
    """Write a token's output, and the state after it if that is kept."""
    (step, value, into, out_of, gate), (rate, _, skip), (y, target) = token, own, results
    (row, _, head, _, p, n), (t, is_last, source) = place, position
    new = decay_of(token, rate) * old + step * value * into
    slot = destination_of(routes, row, t, is_last, source, target)
    at = (slot, t, head, p, n) if has(routes, BUFFERED) else (slot, head, p, n)
    if draft_slots.is_kept(routes, is_last, slot, target):
        write(target, at, new, RAGGED)
    out = ct.sum(new * out_of, 1, keepdims=True)
    out = out if skip is None else out + skip * value
    out = out if gate is None else out * silu(gate)
    write(y, (*at_token(y, place, t), head, p), ct.where(slot < target.shape[0], out, math.nan), RAGGED)
    return new


@ct.kernel
def state_update(
    state: ct.Array, x: ct.Array, dt: ct.Array, A: ct.Array, B: ct.Array, C: ct.Array, D: ct.Array, z: ct.Array,
    dt_bias: ct.Array, y: ct.Array, slots: ct.Array, dst: ct.Array, cu_seqlens: ct.Array, accepted: ct.Array,
    parents: ct.Array, drafts: ct.Array, padding: int, most: int, GIVEN: Int, T: Int,
    HEADS: Int, PER_GROUP: Int, PARTS: Int, P: Int, N: Int, V: Int,
    RAGGED: Bool, TIED: Bool, SKIP: Int, GATE: Bool, BIAS: Bool, SOFTPLUS: Bool,
) -> None:  # fmt: skip
    row, head = ct.bid(0) // (HEADS * PARTS), ct.bid(0) // PARTS % HEADS
    p, n = ct.bid(0) % PARTS * P + ct.arange(P, dtype=ct.int32)[:, None], columns((P, N), V)
    routes = (slots, dst, cu_seqlens, accepted, parents, padding, GIVEN)
    first, length, is_inside = draft_slots.tokens_of(routes, row, x, T if T else most)
    place, slot = (row, first, head, head // PER_GROUP, p, n), draft_slots.source_of(routes, row, state)
    # These loads do not wait for the slot. An empty request reads some other token.
    rate = read(A, (head, 0, 0) if TIED else (head, p, n), RAGGED)
    bias = read(dt_bias, (head, 0 if TIED else p), RAGGED) if BIAS else None
    own = (rate, bias, None if SKIP == NO_SKIP else read(D, (head, 0 if SKIP == SKIP_PER_HEAD else p), RAGGED))
    arrays, options = (x, dt, B, C, z), (RAGGED, TIED, GATE, SOFTPLUS)
    tokens: tuple[Token, ...] = ()
    for t in ct.static_iter(range(T)):
        tokens += (
            token_at(arrays, place, max(min(t, length - 1), -first) if has(routes, PACKED) else t, bias, options),
        )
    if GIVEN and not (is_in(state, slot) & is_inside & (length > 0) & (length <= most)):
        for t in range(length):
            write(y, (*at_token(y, place, t), head, p), ct.where(slot < 0, 0.0, math.nan), RAGGED)
        return

    old = new = read(state, (slot, head, p, n), RAGGED)
    results = (y, drafts if has(routes, BUFFERED) else state)
    if T:
        for t in ct.static_iter(range(T)):
            if t < length:
                new = advanced(new, tokens[t], own, results, routes, place, (t, t == length - 1, slot), RAGGED)
        return

    for t in range(length):
        node = parent_of(routes, row, t)
        if has(routes, TREE) and node != t - 1:
            new, left = ct.zeros((P, N), ct.float32), ct.full((P, N), 1.0, ct.float32)
            while node >= 0:
                earlier = token_at(arrays, place, node, bias, options)
                new, left = new + left * (earlier[0] * earlier[1] * earlier[2]), left * decay_of(earlier, rate)
                node = parent_of(routes, row, node)
            new = new + left * old
        token = token_at(arrays, place, t, bias, options)
        new = advanced(new, token, own, results, routes, place, (t, t == length - 1, slot), RAGGED)


def launch(problem: StepProblem, y: Tensor, shape: Shape, config: Config) -> Launch:
    state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, slots, *_ = problem
    (batch, heads, headdim, dstate, _, tied, _), drafts = shape, problem.drafts
    P, N = config.channels, next_power_of_2(dstate)
    parts, ragged = -(-headdim // P), headdim % P > 0 or dstate < N
    optional = [ABSENT if tensor is None else tensor for tensor in (D, z, dt_bias)]
    routes = draft_slots.arguments(
        slots, drafts, problem.tokens, None if drafts.cu_seqlens is None else drafts.room(slots)
    )
    sizes = (
        heads,
        heads // B.shape[-2],
        parts,
        P,
        N,
        vector_size(state, B, C, None if tied else A, drafts.draft_states),
    )
    skip = NO_SKIP if D is None else SKIP_PER_CHANNEL if D.stride()[1] else SKIP_PER_HEAD
    options = (ragged, tied, skip, z is not None, dt_bias is not None, bool(dt_softplus))
    arguments = (state, x, dt, A, B, C, *optional, y, *routes, *sizes, *options)
    return Launch(state_update, (batch * heads * parts,), arguments, config.occupancy, config.warps)
