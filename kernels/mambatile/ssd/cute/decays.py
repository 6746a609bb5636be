"""The two decay warps. For one tile and chunk, with two tokens to a thread:

    DT          d[t] = clamp(softplus(dt[t] + dt_bias), low, high)
    LOG_DECAY   g[t] = sum over s <= t of A * d[s] * log2(e)
    DECAY       2^g[t], from the chunk's start
    WEIGHT + j  2^(g[e] - g[s]) * d[s] for s <= e, where e is the last token of block j

In bfloat16 the last of these lines holds two weights as a bfloat16 pair, then a pair of what that leaves out.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute import arch

from mambatile.runtime.cute import barriers, ptx
from mambatile.runtime.cute.activations import LOG2E, clamped, softplus
from mambatile.runtime.cute.fragments import lane
from mambatile.runtime.cute.memory import address_of, as_float, load_bits, load_float
from mambatile.runtime.cute.ptx import exp2, select
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute.block import Block, field
from mambatile.ssd.cute.config import BLOCK, DECAY, DT, LINE_BYTES, LOG_DECAY, WEIGHT, L

AHEAD = 6 * L  # tokens by which dt is prefetched into the L2 cache


@cute.jit
def find_decays(block: Block, warp: Int32, low: Float32, high: Float32) -> None:
    """With two tiles each warp has one. With one tile they take every other turn."""
    tiles, dt, count, turn = block.config.tiles, block.arrays.dt, Int32(0), Int32(0)
    own, stride = warp % tiles, 2 // tiles
    while blocks.next_kind(block, count) != blocks.STOP:
        begin, end, chunks = field(block, count, "begin"), field(block, count, "end"), blocks.count_chunks(block, count)
        head = blocks.head_and_channel(block, field(block, count, "tile") + own)[0]
        row = dt._replace(address=address_of(dt, field(block, count, "batch"), 0, head), stride0=dt.stride1)
        start = (turn + warp) & (stride - 1)
        even, odd = _load_pair(row, begin + start * L, end)
        rate, bias = load_float(block.arrays.A, head) * LOG2E, load_float(block.arrays.dt_bias, head)
        for chunk in cutlass.range(start, chunks, stride, unroll=1):
            first, bits = begin + chunk * L, (even, odd)
            even, odd = _load_pair(row, first + stride * L, end)
            d = [_activated(block, as_float(dt, each) + bias, low, high) for each in bits]
            d = [select(token >= first, d[i], Float32(0)) for i, token in enumerate(_tokens(first, end))]
            _store_lines(block, turn + chunk, own, d, rate)
        barriers.arrive(block, blocks.RELEASED, count)
        count, turn = count + 1, turn + chunks


def _tokens(first: Int32, end: Int32) -> list[Int32]:
    """Return the thread's two. In a short chunk, those before `first` are rows of zeros."""
    token = cutlass.min(first, end - L) + 2 * lane()
    return [token, token + 1]


def _load_pair(row: Any, first: Int32, end: Int32) -> list[Int32]:
    tokens = _tokens(first, end)
    for token in tokens:
        ptx.prefetch(address_of(row, cutlass.min(token + AHEAD, end - 1)))
    return [load_bits(row, address_of(row, cutlass.max(token, 0))) for token in tokens]


@cute.jit
def _activated(block: Block, d: Float32, low: Float32, high: Float32) -> Float32:
    if block.sizes.softplus != 0:
        d = softplus(d)
    return clamped(d, low, high)


def _store_lines(block: Block, turn: Int32, own: Int32, d: list[Float32], rate: Float32) -> None:
    def from_below(value: Float32, distance: int) -> Float32:
        return select(lane() >= distance, arch.shuffle_sync_up(value, distance, mask_and_clamp=0), Float32(0))

    odd = d[0] * rate + d[1] * rate
    for power in range(5):
        odd += from_below(odd, 1 << power)
    g = [from_below(odd, 1) + d[0] * rate, odd]
    lines = {LOG_DECAY: g, DT: d, DECAY: [exp2(each) for each in g]}
    for j in range(L // BLOCK):
        last = arch.shuffle_sync(odd, (j + 1) * BLOCK // 2 - 1)
        lines[WEIGHT + j] = [exp2(last - g[i]) * d[i] for i in range(2)]
    if not block.config.is_scaled:
        lines[WEIGHT + L // BLOCK - 1] = _in_halves(*lines[WEIGHT + L // BLOCK - 1])

    barriers.wait(block, blocks.DONE, turn - block.config.stages - 1)
    place = blocks.line(block, blocks.slot_of(block, turn, own), 0) + blocks.in_line(2 * lane())
    for index, pair in lines.items():
        ptx.store_shared(place + index * LINE_BYTES, *pair)
    barriers.arrive(block, blocks.LOADED, turn)


def _in_halves(even: Float32, odd: Float32) -> list[Int32]:
    text = (
        ".reg .b32 pair, a, b; cvt.rn.bf16x2.f32 pair, $3, $2; shl.b32 a, pair, 16; and.b32 b, pair, 0xFFFF0000; "
        "sub.f32 a, $2, a; sub.f32 b, $3, b; cvt.rn.bf16x2.f32 $1, b, a; mov.b32 $0, pair;"
    )
    found: list[Int32] = ptx.ptx(text, even, odd, results=(Int32, Int32), is_pure=True)
    return found
