"""A warpgroup's matrices of 64 rows in registers, and wgmma on them.

Element i of a thread's fragment lies in its row `half(i)`, of two that are 8 apart, and in block i // 8 of 16 columns.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32
from cutlass.cute import arch
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from mambatile.runtime.cute import ptx

ROWS, BLOCK = 64, 16  # of a fragment, and of a warp's part. A tile in shared memory has as many columns as rows.

# As in `ssd.scaling`: no state overflows float32 in the unit of a row of zeros, and a row's largest is under 2^15.
LEAST_BOUND, HEADROOM = 2.0**-36, 14


def half(i: int) -> int:
    return i // 2 % 2


def column(i: int) -> int:
    """Return element i's place among the thread's own columns."""
    return i // 4 * 2 + i % 2


def lane() -> Int32:
    return arch.thread_idx()[0] & 31


def thread() -> Int32:
    return arch.thread_idx()[0] & 127


def first_row() -> Int32:
    return (thread() >> 5) * BLOCK + (lane() >> 2)


def fragment_of(values: Sequence[Any], dtype: Any = Float32) -> Any:
    wide = cute.make_rmem_tensor(len(values), Float32)
    for i, value in enumerate(values):
        wide[i] = value
    return rounded(wide.load(), dtype)


def rounded(vector: Any, dtype: Any) -> Any:
    found = cute.make_rmem_tensor(cute.size(vector.shape), dtype)
    cute.make_tensor(found.iterator, cute.make_layout(vector.shape)).store(vector.to(dtype))
    return found


def widened(fragment: Any) -> Any:
    """Return a 16-bit fragment's values in float32."""
    if fragment.element_type is not BFloat16:
        return fragment.load().to(Float32)
    return fragment_of(unpacked(words_of(fragment))).load()


def words_of(fragment: Any) -> list[Int32]:
    words = cute.recast_tensor(fragment, Int32)
    return [words[i] for i in range(cute.size(words))]


def of_words(words: Sequence[Int32], dtype: Any) -> Any:
    found = cute.make_rmem_tensor(len(words), Int32)
    for i, word in enumerate(words):
        found[i] = word
    return cute.recast_tensor(found, dtype)


def unpacked(pairs: Iterable[Int32]) -> list[Float32]:
    """The compiler would take three instructions for a bfloat16 pair."""
    text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
    return [value for pair in pairs for value in ptx.ptx(text, pair, results=(Float32, Float32), is_pure=True)]


def part_of(fragment: Any, first: int, size: int) -> Any:
    return cute.make_tensor(fragment.iterator + first, cute.make_layout(size))


def by_row(values: Sequence[Any], size: int) -> Any:
    """Return a vector of a fragment's size, from a value for each of the two rows."""
    return _spread(values, cute.make_layout(((2, 2, size // 4),), stride=((0, 1, 0),)))


def by_column(values: Sequence[Any]) -> Any:
    return _spread(values, cute.make_layout(((2, 2, len(values) // 2),), stride=((1, 0, 2),)))


def _spread(values: Sequence[Any], layout: Any) -> Any:
    return cute.make_tensor(fragment_of(values).iterator, layout).load().reshape(cute.size(layout))


def units_of(fragment: Any) -> tuple[list[Float32], list[Float32]]:
    """Return for each row the power of two in which it fills float16's range, and the reciprocals."""
    units = []
    for row in range(2):
        bound = Float32(LEAST_BOUND)
        for i in (i for i in range(cute.size(fragment)) if half(i) == row):
            text = ".reg .f32 size; abs.f32 size, $2; max.f32 $0, $1, size;"
            bound = ptx.ptx(text, bound, fragment[i], results=(Float32,), is_pure=True)
        for distance in (1, 2):
            bound = arch.fmax(bound, arch.shuffle_sync_bfly(bound, distance))
        text = f".reg .b32 bits; and.b32 bits, $1, 0x7F800000; sub.s32 $0, bits, {HEADROOM << 23};"
        units.append(ptx.ptx(text, bound, results=(Float32,), is_pure=True))
    return units, [inverse(unit) for unit in units]


def inverse(unit: Float32) -> Float32:
    text = ".reg .b32 bits; mov.b32 bits, $1; sub.s32 $0, 0x7F000000, bits;"
    return ptx.ptx(text, unit, results=(Float32,), is_pure=True)


def transposed(buffers: Any) -> Any:
    rows, columns, count = buffers.shape
    return cute.composition(buffers, cute.make_ordered_layout((columns, rows, count), (1, 0, 2)))


def tile_layout(dtype: Any, columns: int, count: int, rows: int = ROWS) -> Any:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype)
    return cute.tile_to_shape(atom, (rows, columns, count), (0, 1, 2))


def mma_of(dtype: Any, columns: int, b_major: Any, a_source: Any) -> Any:
    return hopper_helpers.make_trivial_tiled_mma(
        dtype, dtype, OperandMajorMode.K, b_major, Float32, (1, 1, 1), (64, columns), a_source
    )


def right_operand(mma: Any, buffers: Any, stage: Int32) -> Any:
    return mma.make_fragment_B(mma.get_slice(0).partition_B(buffers))[None, None, None, stage]


def left_operand(mma: Any, buffers: Any, stage: Int32) -> list[Any]:
    """Return the blocks of one in shared memory."""
    blocks = mma.make_fragment_A(mma.get_slice(0).partition_A(buffers))
    return [blocks[None, None, j, stage] for j in range(cute.size(buffers.shape[1]) // BLOCK)]


def left_blocks(mma: Any, fragment: Any) -> list[Any]:
    """Return a fragment's blocks as left operands."""
    blocks = cute.size(fragment) // 8
    shaped = cute.make_tensor(fragment.iterator, cute.make_layout(mma.partition_shape_A((64, BLOCK * blocks))))
    return [shaped[None, None, j] for j in range(blocks)]


def multiply(mma: Any, total: Any, left: Iterable[Any], right: Any, first: int = 0, adds: bool = True) -> None:
    """Start total (+)= left right^T, with the right operand's blocks from `first` on."""
    atom = cute.make_mma_atom(mma.op)
    shaped = cute.make_tensor(total.iterator, cute.make_layout(mma.partition_shape_C((64, 2 * cute.size(total)))))
    warpgroup.fence()
    for j, each in enumerate(left):
        atom.set(warpgroup.Field.ACCUMULATE, adds or j > 0)
        cute.gemm(atom, shaped, each, right[None, None, first + j], shaped)
    warpgroup.commit_group()


def load_transposed(address: Int32, dtype: Any) -> Any:
    """Return the [channel, token] fragment of a [token, channel] tile, from its start plus `transposing_offset`."""
    found = cute.make_rmem_tensor(32, dtype)
    words, text = (
        cute.recast_tensor(found, Int32),
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];",
    )
    for j in range(ROWS // BLOCK):
        for i, word in enumerate(ptx.ptx(text, address + j * BLOCK * 128, results=(Int32,) * 4)):
            words[4 * j + i] = word
    return found


def load_block(tile: Int32, j: int) -> list[Float32]:
    """Return the warp's rows of one block of bfloat16 columns. Further tiles follow the first."""
    text, (other, own) = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", divmod(j, ROWS // BLOCK)
    return unpacked(ptx.ptx(text, _straight(tile, own) + other * 2 * ROWS**2, results=(Int32,) * 4))


def store_transposed(address: Int32, fragment: Any) -> None:
    for j in range(ROWS // BLOCK):
        _store_matrices(address + j * BLOCK * 128, part_of(fragment, 8 * j, 8), ".trans")


def store_block(tile: Int32, j: Any, block: Any) -> None:
    """Store the warp's rows of one block of columns."""
    _store_matrices(_straight(tile, j), block, "")


def _store_matrices(address: Int32, block: Any, mode: str) -> None:
    text = f"stmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 [$0], {{$1, $2, $3, $4}};"
    ptx.ptx(text, address, *words_of(block))


def _straight(tile: Int32, j: Any) -> Int32:
    return _swizzled(tile, (thread() >> 5) * BLOCK + (lane() & 15), lane() >> 4) ^ j * 2 * BLOCK


def transposing_offset() -> Int32:
    row, part = (lane() >> 4) * 8 + (lane() & 7), 2 * (thread() >> 5) + ((lane() >> 3) & 1)
    return _swizzled(Int32(0), row, part)


def _swizzled(tile: Int32, row: Int32, part: Int32) -> Int32:
    """Return the address of 16 bytes of a row of 128."""
    return tile + (row * 128 + (part ^ (lane() & 7)) * 16)


def folded(low: Sequence[Float32], high: Sequence[Float32], distance: int) -> list[Float32]:
    """Add up two lanes that are so far apart. The lower gets the sums of `low`, and the higher those of `high`."""
    is_high = (lane() & distance) != 0
    return [
        ptx.select(is_high, other, one) + arch.shuffle_sync_bfly(ptx.select(is_high, one, other), distance)
        for one, other in zip(low, high, strict=True)
    ]


def summed(value: Float32, lanes: int) -> Float32:
    """Return the sum over so many neighbouring lanes, to each of them."""
    for power in range(lanes.bit_length() - 1):
        value += arch.shuffle_sync_bfly(value, 1 << power)
    return value
