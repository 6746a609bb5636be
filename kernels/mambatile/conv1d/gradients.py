"""The convolution's backward kernels. With v the forward pass's sum before its activation:

    g[t]  = dy[t] * silu'(v[t])
    dx[t] = sum over lag < K of weight[K - 1 - lag] * g[t + lag]
    dweight[K - 1 - lag] = sum of g[t] * x[t - lag]            dbias = sum of g[t]

A block takes one tile after another, and asks for the next before it works on this one. In a channel-last row those
follow each other in every thread, which carries the last x and g along. Otherwise a strip computes g for K - 1 tokens
past its end too. `edge_gradients` then mends the ends of a row that has states. Each block writes its own part of the
last two sums, and `filter_gradients` adds the parts in a fixed order, so every run gives the same bits.
"""

from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.conv1d import strips
from mambatile.conv1d.problem import ConvProblem, Shape
from mambatile.conv1d.strips import THREADS, Columns, Config, earlier, labels_at, run_of, split
from mambatile.runtime.activations import sigmoid
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import ABSENT, Bool, Int, read, write

TILE = 4096  # elements, of `filter_gradients`


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_states: Tensor | None


Filter = tuple[Columns, ct.Tile | float]  # the taps and the bias
Row = tuple[ct.Array, ct.Array, ct.Array, ct.Array, int, ct.Tile]  # x, dy, seq_idx, the initial states; batch, channel
Run = tuple[Columns, Columns, Columns]  # x, seq_idx and dy. The first two start HALO tokens before the last.


def activation_gradients(run: Run, own: Filter, HALO: int, PACKED: bool, SILU: bool) -> Columns:
    (values, labels, seeds), (taps, offset) = run, own
    gs: Columns = ()
    for t in ct.static_iter(range(len(seeds))):
        g = seeds[t]
        if SILU:
            v = strips.filtered(strips.window_of(values, labels, HALO + t, len(taps), PACKED), taps, offset)
            opening = sigmoid(v)
            g = g * (opening + v * opening * (1.0 - opening))
        gs += (ct.where(labels[HALO + t] < 0, 0.0, g) if PACKED else g,)
    return gs


def with_terms(sums: Columns, gs: Columns, run: Run, HALO: int, PACKED: bool) -> Columns:
    """Add to the sums, which are by lag and then the bias's."""
    for t in ct.static_iter(range(len(gs))):
        window = strips.window_of(run[0], run[1], HALO + t, len(sums) - 1, PACKED)
        added: Columns = ()
        for lag in ct.static_iter(range(len(window))):
            added += (sums[lag] + gs[t] * window[lag],)
        sums = added + (sums[-1] + gs[t],)  # noqa: RUF005
    return sums


def input_gradients(gs: Columns, labels: Columns, taps: Columns, T: int, PACKED: bool) -> ct.Tile:
    """Of the first T of these tokens, from those that see each."""
    found: Columns = ()
    for t in ct.static_iter(range(T)):
        total = taps[0] * gs[t]
        for lag in ct.static_iter(range(1, len(taps))):
            g = gs[t + lag]
            total = total + taps[lag] * (
                ct.where(strips.reach_of(labels, t + lag, lag + 1)[lag], g, 0.0) if PACKED else g
            )
        found += (total,)
    return strips.joined(found)


def run_from(row: Row, first: ct.Tile, pieces: int, HALO: int, PACKED: bool, INITIAL: bool) -> Run:
    """So many times HALO tokens, anywhere in or around the row."""
    x, dy, seq_idx, initial, batch, channel = row
    values: Columns = ()
    labels: Columns = ()
    seeds: Columns = ()
    for piece in ct.static_iter(range(-1, pieces)):
        token = run_of(first + piece * HALO, HALO)
        values += split(earlier(x, initial, batch, channel, token, INITIAL))
        labels += labels_at(seq_idx, batch, token) if PACKED else ()
        seeds += split(read(dy, (batch, channel, token), True)) if piece >= 0 else ()
    return values, labels, seeds


def fetched(row: Row, first: ct.Tile, is_wanted: bool, T: int, HALO: int, CARRY: bool) -> Columns:
    """A lap's x and dy in their own dtype, piece by piece. Outside the batch nothing is read."""
    x, dy, _, _, batch, channel = row
    at = (ct.where(is_wanted, batch, -1), channel)
    if CARRY:
        return ct.gather(x, (*at, run_of(first + HALO, T))), ct.gather(dy, (*at, run_of(first + HALO, T)))
    own, after = (*at, run_of(first, T)), (*at, run_of(first + T, HALO))
    before = ct.gather(x, (*at, run_of(first - HALO, HALO)))
    return before, ct.gather(x, own), ct.gather(x, after), ct.gather(dy, own), ct.gather(dy, after)


def widened(pieces: Columns) -> Columns:
    columns: Columns = ()
    for piece in ct.static_iter(pieces):
        columns += split(piece.astype(ct.float32))
    return columns


@ct.kernel
def convolve_gradients(
    x: ct.Array, weight: ct.Array, dy: ct.Array, dx: ct.Array, bias: ct.Array, seq_idx: ct.Array, initial: ct.Array,
    parts: ct.Array, laps: int, tiles: int, spans: int, W: Int, S: Int, T: Int, HALO: Int, K: Int,
    CARRY: Bool, BIAS: Bool, PACKED: Bool, INITIAL: Bool, SILU: Bool,
) -> None:  # fmt: skip
    batch, tile, span = strips.place_of(tiles, spans, CARRY)
    channel, begin = strips.channels_of(tile, W), span * laps
    end = min(begin + laps, ct.astype(ct.cdiv(x.shape[2], S * T), ct.int32))
    own = (strips.taps_of(weight, tile, W, K), read(bias, (channel,), True) if BIAS else 0.0)
    row, sums = (x, dy, seq_idx, initial, batch, channel), split(ct.zeros((W, S, 4 * HALO), ct.float32))[: K + 1]
    ahead = fetched(row, strips.starts(begin, S, T), True, T, HALO, CARRY)
    if CARRY:  # g runs HALO tokens ahead of dx, so the span before has added these tokens' terms
        lead = run_from(row, strips.starts(begin, S, T), 1, HALO, PACKED, INITIAL)
        gs = activation_gradients(lead, own, HALO, PACKED, SILU)
        if span == 0:
            sums = with_terms(sums, gs, lead, HALO, PACKED)
        values, labels = lead[0][HALO:], lead[1][HALO:]

    for lap in range(begin, end):
        first, pieces = strips.starts(lap, S, T), ahead
        ahead = fetched(row, first + S * T, lap + 1 < end, T, HALO, CARRY)
        if CARRY:
            later = labels_at(seq_idx, batch, run_of(first + HALO, T)) if PACKED else ()
            run = (values + widened(pieces[:1]), labels + later, widened(pieces[1:]))
            new = activation_gradients(run, own, HALO, PACKED, SILU)
            sums, found = with_terms(sums, new, run, HALO, PACKED), input_gradients(gs + new, run[1], own[0], T, PACKED)
            values, labels, gs = run[0][T:], run[1][T:], new[T - HALO :]
        else:
            around = run_from(row, first, T // HALO + 1, HALO, PACKED, INITIAL)  # the compiler drops what is not used
            run = (around[0] if INITIAL else widened(pieces[:3]), around[1], widened(pieces[3:])[: T + K - 1])
            new = activation_gradients(run, own, HALO, PACKED, SILU)
            sums, found = (
                with_terms(sums, new[:T], run, HALO, PACKED),
                input_gradients(new, run[1][HALO:], own[0], T, PACKED),
            )
        # In a loop, a scatter would have a barrier after each of its instructions.
        ct.store(dx, (batch, tile, lap), found.astype(dx.dtype).reshape((1, W, S * T)), allow_tma=False)

    lines = strips.joined(
        (sums + sums)[: 2 * HALO if 2 * HALO > K else 4 * HALO]
    )  # those past the bias's are not written
    line = ct.arange(lines.shape[2], dtype=ct.int32)[None, None, :]
    write(parts, (batch * spans + span, line, channel), ct.sum(lines, 1, keepdims=True), True)


@ct.kernel
def edge_gradients(
    x: ct.Array, weight: ct.Array, dy: ct.Array, dx: ct.Array, bias: ct.Array, seq_idx: ct.Array, initial: ct.Array,
    dfinal: ct.Array, dinitial: ct.Array, tiles: int, HALO: Int, K: Int,
    BIAS: Bool, PACKED: Bool, INITIAL: Bool, FINAL: Bool, SILU: Bool,
) -> None:  # fmt: skip
    """The gradients of the tokens before a row, and again those of its last, of which the final states are copies."""
    is_last, tile, batch = ct.bid(0) % 2 == 1, ct.bid(0) // 2 % tiles, ct.bid(0) // (2 * tiles)
    channel, length = strips.channels_of(tile, THREADS), ct.astype(x.shape[2], ct.int32)
    own = (strips.taps_of(weight, tile, THREADS, K), read(bias, (channel,), True) if BIAS else 0.0)
    first = ct.full((1, 1, 1), length - HALO if is_last else -HALO, ct.int32)
    run, token = (
        run_from((x, dy, seq_idx, initial, batch, channel), first, 2, HALO, PACKED, INITIAL),
        run_of(first, HALO),
    )
    found = input_gradients(activation_gradients(run, own, HALO, PACKED, SILU), run[1][HALO:], own[0], HALO, PACKED)
    if FINAL:
        found = found + read(dfinal, (batch, channel, token - length + K - 1), True)
        if is_last:
            write(dx, (batch, channel, token), found, True)
    if INITIAL and not is_last:
        write(dinitial, (batch, channel, token + K - 1), found, True)


@ct.kernel
def filter_gradients(
    parts: ct.Array, dweight: ct.Array, dbias: ct.Array, lines: int, PARTS: Int, K: Int, BIAS: Bool
) -> None:
    CHANNELS = TILE // PARTS
    line, channel = ct.bid(0) % lines, ct.bid(0) // lines * CHANNELS + ct.arange(CHANNELS, dtype=ct.int32)
    totals = ct.zeros((PARTS, CHANNELS), ct.float32)
    for first in range(0, parts.shape[0], PARTS):
        totals = totals + read(parts, (first + ct.arange(PARTS, dtype=ct.int32)[:, None], line, channel), True)
    total = ct.sum(totals, 0)
    write(dweight, (channel, K - 1 - line), total, True)  # the bias's line lies outside
    if BIAS and line == K:
        write(dbias, (channel,), total, True)


def launches(
    problem: ConvProblem, dy: Tensor, dfinal: Tensor | None, found: Gradients, shape: Shape, config: Config
) -> list[Launch]:
    x, weight, bias, seq_idx, initial, _, has_silu = problem
    (batch, dim, _, width, *_), weight = shape, strips.flat_if_whole(weight)
    optional = (bias, seq_idx, initial, dfinal) if width > 1 else (bias, seq_idx, None, None)
    given = [ABSENT if each is None else each for each in (*optional, found.initial_states, found.bias)]
    has = [each is not None for each in optional]
    arrays, (blocks, sizes) = (x, weight, dy, found.x, *given[:3]), strips.tiling(shape, config, config.laps)
    parts = x.new_empty((blocks // sizes[0], width + 1, dim), dtype=torch.float32)
    lines, at_once, tiles = width + has[0], 32 if len(parts) <= 32 else 128, -(-dim // THREADS)

    main = (*arrays, parts, config.laps, *sizes, shape.channel_last, *has[:3], has_silu)
    edges = (*arrays, *given[3:5], tiles, *sizes[-2:], *has, has_silu)
    totals = (parts, found.weight, given[5], lines, at_once, width, has[0])
    return [
        Launch(convolve_gradients, (blocks,), main, config.occupancy),
        *[Launch(edge_gradients, (2 * batch * tiles,), edges)] * (has[2] or has[3]),
        Launch(filter_gradients, (lines * -(-dim * at_once // TILE),), totals),
    ]
