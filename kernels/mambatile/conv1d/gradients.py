"""The convolution's backward kernels. With v the forward pass's sum before its activation:

    g[t]  = dy[t] * silu'(v[t])
    dx[t] = sum over lag < K of weight[K - 1 - lag] * g[t + lag]
    dweight[K - 1 - lag] = sum of g[t] * x[t - lag]            dbias = sum of g[t]

A strip computes v again, for K - 1 tokens past its end too. Each block writes its own part of the last two sums, and
`filter_gradients` adds the parts in a fixed order, so every run gives the same bits.
"""

from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.conv1d import strips
from mambatile.conv1d.problem import ConvProblem, Shape
from mambatile.conv1d.strips import Columns, Config, earlier, labels_at, run_of, split
from mambatile.runtime.activations import sigmoid
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import ABSENT, Bool, Int, read, write

TILE = 4096  # elements, of `filter_gradients`


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_states: Tensor | None


@ct.kernel
def convolve_gradients(
    x: ct.Array, weight: ct.Array, dy: ct.Array, dx: ct.Array, parts: ct.Array,
    bias: ct.Array, seq_idx: ct.Array, initial: ct.Array, dfinal: ct.Array, dinitial: ct.Array,
    laps: int, tiles: int, spans: int, W: Int, S: Int, T: Int, HALO: Int, K: Int,
    CHANNEL_LAST: Bool, BIAS: Bool, PACKED: Bool, INITIAL: Bool, FINAL: Bool, SILU: Bool,
) -> None:  # fmt: skip
    batch, tile, span = strips.place_of(tiles, spans, CHANNEL_LAST)
    channel, end = strips.channels_of(tile, W), ct.astype(ct.cdiv(x.shape[2], S * T), ct.int32)
    taps, offset = strips.taps_of(weight, tile, W, K), read(bias, (channel,), True) if BIAS else 0.0
    sums: Columns = ()  # by lag, and last the bias's
    for _ in ct.static_iter(range(K + 1)):
        sums += (ct.zeros((W, S, 1), ct.float32),)

    for lap in range(span * laps, min(span * laps + laps, end)):
        first = strips.starts(lap, S, T)
        before, token, after = run_of(first - HALO, HALO), run_of(first, T), run_of(first + T, HALO)
        values = split(earlier(x, initial, batch, channel, before, INITIAL))
        values += split(read(x, (batch, channel, token), True)) + split(read(x, (batch, channel, after), True))
        seeds = split(read(dy, (batch, channel, token), True)) + split(read(dy, (batch, channel, after), True))
        labels: Columns = ()
        if PACKED:
            labels = labels_at(seq_idx, batch, before) + labels_at(seq_idx, batch, token)
            labels += labels_at(seq_idx, batch, after)

        gs: Columns = ()
        for t in ct.static_iter(range(T + K - 1)):
            window, g = strips.window_of(values, labels, HALO + t, K, PACKED), seeds[t]
            if SILU:
                v = strips.filtered(window, taps, offset)
                opening = sigmoid(v)
                g = g * (opening + v * opening * (1.0 - opening))
            g = ct.where(labels[HALO + t] < 0, 0.0, g) if PACKED else g
            gs += (g,)
            if t < T:
                added: Columns = ()
                for lag in ct.static_iter(range(K)):
                    added += (sums[lag] + g * window[lag],)
                sums = added + (sums[K] + g,)  # noqa: RUF005

        found: Columns = ()
        for t in ct.static_iter(range(T)):
            own = reaching(gs, taps, labels, t, HALO, PACKED)
            found += (with_final(own, dfinal, x, batch, channel, first + t, FINAL),)
        # In a loop, a scatter would have a barrier after each of its instructions.
        ct.store(dx, (batch, tile, lap), strips.joined(found).astype(dx.dtype).reshape((1, W, S * T)), allow_tma=False)

        if INITIAL and lap == 0:
            for t in ct.static_iter(range(1 - K, 0)):  # only the first strip's lie within the states
                own = with_final(
                    reaching(gs, taps, labels, t, HALO, PACKED), dfinal, x, batch, channel, first + t, FINAL
                )
                write(dinitial, (batch, channel, first + t + K - 1), own, True)

    for line in ct.static_iter(range(K + 1)):
        write(parts, (batch * spans + span, line, channel), ct.sum(sums[line], 1, keepdims=True), True)


def reaching(gs: Columns, taps: Columns, labels: Columns, t: int, HALO: int, PACKED: bool) -> ct.Tile:
    """The gradient of a strip's token t, from those of its tokens that see it."""
    total = ct.zeros(gs[0].shape, ct.float32)
    for lag in ct.static_iter(range(max(0, -t), len(taps))):
        g = gs[t + lag]
        total = total + taps[lag] * (
            ct.where(strips.reach_of(labels, HALO + t + lag, lag + 1)[lag], g, 0.0) if PACKED else g
        )
    return total


def with_final(
    found: ct.Tile, dfinal: ct.Array, x: ct.Array, batch: int, channel: ct.Tile, token: ct.Tile, FINAL: bool
) -> ct.Tile:
    """The final states are copies of the last tokens."""
    return found + read(dfinal, (batch, channel, token - x.shape[2] + dfinal.shape[2]), True) if FINAL else found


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
    optional = (bias, seq_idx, initial, dfinal) if shape.width > 1 else (bias, seq_idx, None, None)
    given = [ABSENT if each is None else each for each in (*optional, found.initial_states, found.bias)]
    blocks, sizes = strips.tiling(shape, config, config.laps)
    count = blocks // sizes[0]
    parts = x.new_empty((count, shape.width + 1, shape.dim), dtype=torch.float32)
    options = (shape.channel_last, *[each is not None for each in optional], has_silu)
    arguments = (x, weight, dy, found.x, parts, *given[:5], config.laps, *sizes, *options)
    lines, at_once = shape.width + (bias is not None), 32 if count <= 32 else 128
    totals = (parts, found.weight, given[5], lines, at_once, shape.width, bias is not None)
    return [
        Launch(convolve_gradients, (blocks,), arguments, config.occupancy),
        Launch(filter_gradients, (lines * -(-shape.dim * at_once // TILE),), totals),
    ]
