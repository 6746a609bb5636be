"""The parts of a walk's work on one chunk. With the tile's state S[p, n] in registers:

    y^T = ((S C^T) * decay + D x^T + x^T mix^T) * silu(z^T)
    S   = S * decay[last] + (x^T * weight) B

In float16, each row of S, of the weighted x and of mix is counted in a power of two that fits it into that dtype. They
come from the values themselves, so the bits do not depend on where a walk starts.

While wgmma reads shared memory, a load from there takes several times as long. So loads are parts of their own.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from mambatile.runtime.cute import barriers, fragments, ptx
from mambatile.runtime.cute.activations import sigmoid
from mambatile.runtime.cute.fragments import by_column, by_row, left_blocks, multiply, right_operand, rounded
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute.block import Block, line, operand_type, own_columns, slot_of, stage_of, tile_at
from mambatile.ssd.cute.config import BLOCK, DECAY, MIX_STAGES, MIX_UNIT, WEIGHT, L

Units = list[Float32]  # none in bfloat16


class ForState(NamedTuple):
    x: list[Int32]
    weights: list[Float32]
    decay: Float32


class ForOutput(NamedTuple):
    x: Any
    decays: list[Float32]


class Update(NamedTuple):
    weighted: Any  # x^T * weight, in pairs
    units: Units  # of its rows
    decay: Float32


def load_for_state(block: Block, turn: Int32, own: Int32) -> ForState:
    slot = slot_of(block, turn, own)
    x = fragments.words_of(fragments.load_transposed(_place(block, block.xs, slot), operand_type(block.config)))
    weights = own_columns(line(block, slot, WEIGHT + L // BLOCK - 1))
    return ForState(x, weights, ptx.load_shared(line(block, slot, DECAY) + blocks.in_line(L - 1), Float32))


def load_for_output(block: Block, turn: Int32, own: Int32) -> ForOutput:
    slot = slot_of(block, turn, own)
    x = fragments.load_transposed(_place(block, block.xs, slot), operand_type(block.config))
    return ForOutput(x, own_columns(line(block, slot, DECAY)))


def weigh(block: Block, loaded: ForState) -> Update:
    (x, weights, decay), dtype = loaded, operand_type(block.config)
    if block.config.is_scaled:
        exact = fragments.widened(fragments.of_words(x, dtype)) * by_column(weights)
        units, inverses = fragments.units_of(rounded(exact, Float32))
        return Update(cute.recast_tensor(rounded(exact * by_row(inverses, 32), dtype), Int32), units, decay)
    # With a weight in two halves, this is right to 16 bits before its one rounding, in 2 instructions and not 5.
    text = ".reg .b32 rest; mul.rn.bf16x2 rest, $1, $3; fma.rn.bf16x2 $0, $1, $2, rest;"
    pairs = [ptx.ptx(text, x[i], *weights[i // 2 * 2 :][:2], results=(Int32,)) for i in range(16)]
    return Update(fragments.of_words(pairs, Int32), [], decay)


def start_update(block: Block, turn: Int32, state: Any, update: Update) -> None:
    """The state is then in the update's units."""
    factors = [update.decay * fragments.inverse(unit) for unit in update.units]
    state.store(state.load() * (by_row(factors, cute.size(state)) if factors else update.decay))
    start_adding(block, turn, state, update.weighted)


def start_adding(block: Block, turn: Int32, state: Any, weighted: Any) -> None:
    config = block.config
    mma = fragments.mma_of(operand_type(config), config.dstate_tile, OperandMajorMode.MN, warpgroup.OperandSource.RMEM)
    bs = right_operand(mma, fragments.transposed(block.bs), stage_of(turn, config.stages))
    multiply(mma, state, left_blocks(mma, cute.recast_tensor(weighted, operand_type(config))), bs)


def start_reading(block: Block, turn: Int32, out: Any, panel: Any, first: int = 0) -> None:
    """Start S C^T for the rounded elements of the state from `first` on."""
    mma = _mma(block)
    cs = right_operand(mma, block.cs, stage_of(turn, block.config.stages))
    multiply(mma, out, left_blocks(mma, panel), cs, first // 8, adds=first > 0)


def start_mixing(block: Block, turn: Int32, own: Int32, out: Any, units: Units, loaded: ForOutput, skips: Any) -> Units:
    """From S C^T in these units, start y before its gate. Return its columns' units."""
    config, mma, earlier = block.config, _mma(block), out.load() * by_row(units, 32) if units else out.load()
    total = earlier * by_column(loaded.decays) + fragments.widened(loaded.x) * by_row(skips, 32)
    barriers.wait(block, blocks.MIXED, turn)
    mix_units = own_columns(line(block, slot_of(block, turn, own), MIX_UNIT)) if config.is_scaled else []
    out.store(total * by_column([fragments.inverse(each) for each in mix_units]) if mix_units else total)
    mixes = right_operand(mma, block.mixes, stage_of(turn, MIX_STAGES) * config.tiles + own)
    multiply(mma, out, left_blocks(mma, loaded.x), mixes)
    return mix_units


def load_gates(block: Block, turn: Int32, own: Int32) -> Any:
    if not block.config.gated:
        return None
    tile = _place(block, block.zs, stage_of(turn, block.config.stages) * block.config.tiles + own)
    z = fragments.widened(fragments.load_transposed(tile, operand_type(block.config)))
    return fragments.fragment_of([z[i] * sigmoid(z[i]) for i in range(32)]).load()


def store_output(block: Block, turn: Int32, own: Int32, out: Any, units: Units, gates: Any) -> None:
    """In place of x. The loader has the fence between this and TMA, since it has time for one."""
    y = out.load() * by_column(units) if units else out.load()
    result = rounded(y if gates is None else y * gates, operand_type(block.config))
    fragments.store_transposed(_place(block, block.xs, slot_of(block, turn, own)), result)


def finish(block: Block, turn: Int32, state: Any, units: Units) -> None:
    barriers.arrive(block, blocks.DONE, turn)
    if units:
        state.store(state.load() * by_row(units, cute.size(state)))


def _place(block: Block, buffers: Any, index: Int32) -> Int32:
    return tile_at(buffers, index) + (fragments.transposing_offset() if block.offset is None else block.offset)


def _mma(block: Block) -> Any:
    return fragments.mma_of(operand_type(block.config), L, OperandMajorMode.K, warpgroup.OperandSource.RMEM)
