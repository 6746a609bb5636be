"""The convolution's forward kernel. One block takes one tile, as `strips` lays it out.

y[t] = silu(bias + sum over lag < K of weight[K - 1 - lag] * x[t - lag])
"""

import cuda.tile as ct
from torch import Tensor

from mambatile.conv1d import strips
from mambatile.conv1d.problem import ConvProblem, Shape
from mambatile.conv1d.strips import Columns, Config, earlier, run_of, split
from mambatile.runtime.activations import silu
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import ABSENT, Bool, Int, read, write


@ct.kernel
def convolve(
    x: ct.Array, weight: ct.Array, bias: ct.Array, seq_idx: ct.Array, initial: ct.Array, y: ct.Array, final: ct.Array,
    tiles: int, spans: int, W: Int, S: Int, T: Int, HALO: Int, K: Int,
    CHANNEL_LAST: Bool, BIAS: Bool, PACKED: Bool, INITIAL: Bool, FINAL: Bool, SILU: Bool,
) -> None:  # fmt: skip
    batch, tile, span = strips.place_of(tiles, spans, CHANNEL_LAST)
    channel, first = strips.channels_of(tile, W), strips.starts(span, S, T)
    taps, offset = strips.taps_of(weight, tile, W, K), read(bias, (channel,), True) if BIAS else 0.0
    before, token = run_of(first - HALO, HALO), run_of(first, T)
    halo = (
        earlier(x, initial, batch, channel, before, True)
        if INITIAL and span == 0
        else read(x, (batch, channel, before), True)
    )
    values = split(halo) + split(read(x, (batch, channel, token), True))
    labels = strips.labels_at(seq_idx, batch, before) + strips.labels_at(seq_idx, batch, token) if PACKED else ()

    out: Columns = ()
    for t in ct.static_iter(range(HALO, HALO + T)):
        total = strips.filtered(strips.window_of(values, labels, t, K, PACKED), taps, offset)
        total = ct.where(labels[t] < 0, 0.0, total) if PACKED else total
        out += (silu(total) if SILU else total,)
    write(y, (batch, channel, token), strips.joined(out), True)

    if FINAL and span == 0:
        last = run_of(ct.full((1, 1, 1), x.shape[2] - HALO, ct.int32), HALO)
        write(
            final, (batch, channel, last - x.shape[2] + K - 1), earlier(x, initial, batch, channel, last, INITIAL), True
        )


def launch(problem: ConvProblem, y: Tensor, final: Tensor | None, shape: Shape, config: Config) -> Launch:
    x, weight, bias, seq_idx, initial, _, has_silu = problem
    optional = (bias, seq_idx, initial, final) if shape.width > 1 else (bias, seq_idx, None, None)
    given = [ABSENT if each is None else each for each in optional]
    blocks, sizes = strips.tiling(shape, config, 1)
    options = (shape.channel_last, *[each is not None for each in optional], has_silu)
    return Launch(
        convolve,
        (blocks,),
        (x, strips.flat_if_whole(weight), *given[:3], y, given[3], *sizes, *options),
        config.occupancy,
    )
