"""The scores of a chunk's pairs of tokens, and their gradient's sum over the heads, in shared memory.

A pair has room for 48 bits, and each of the two numbers gets the upper 24 of a float32. A score in bfloat16 would be
too coarse for A's gradient, which is a sum that mostly cancels.

Each block of 16 by 16 pairs on or above the diagonal has a record, which only one warp touches. It has three parts, of
16 bytes for each thread. Two hold the dscores, each with its score's third byte as its own last. One holds the
scores' upper halves.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from mambatile.runtime.cute import ptx
from mambatile.runtime.cute.fragments import lane
from mambatile.ssd.backward.cute.block import PART_BYTES, RECORD_BYTES, WARPS, Block

OWN = range(8)  # a thread's pairs of one record


class Record(NamedTuple):
    address: Int32  # of the thread's place in it
    is_kept: Any  # a block below the diagonal has none, and reads another's


def record(block: Block, warp: Int32, columns: Any) -> Record:
    index = (WARPS - 1) * warp - (warp * (warp - 1) >> 1) + columns
    return Record(block.stash + index * RECORD_BYTES + 16 * lane(), columns >= warp)


def fill(record: Record, scores: Sequence[Float32]) -> None:
    """Each of the dscores starts as a subnormal number, which is zero in bfloat16."""
    _store(record, 0, [ptx.permuted(each, 0, 0x4441, Int32) for each in scores])
    _store(record, 2, [ptx.permuted(scores[i], scores[i + 1], 0x7632, Int32) for i in OWN[::2]])


def load_dscores(record: Record) -> list[Float32]:
    return [each for part in range(2) for each in ptx.load_shared(record.address + part * PART_BYTES, Float32, 4)]


def load_scores(record: Record, dscores: Sequence[Float32]) -> list[Float32]:
    halves = ptx.load_shared(record.address + 2 * PART_BYTES, Int32, 4)
    return [ptx.permuted(halves[i // 2], dscores[i], 0x3244 if i % 2 else 0x1044, Float32) for i in OWN]


def store_dscores(record: Record, dscores: Sequence[Float32], scores: Sequence[Float32]) -> None:
    _store(record, 0, [ptx.permuted(dscores[i], scores[i], 0x3214, Int32) for i in OWN])


def _store(record: Record, first: int, words: list[Int32]) -> None:
    for part in range(len(words) // 4):
        ptx.store_if(record.is_kept, record.address + (first + part) * PART_BYTES, *words[4 * part : 4 * part + 4])
