"""Packed sequences, as the kernels see them.

`marks` is the local `seq_idx`, [batch * chunk, token in the chunk]: the number of restarts so far in a token's chunk.
So the state that enters a chunk belongs to the tokens numbered 0.
"""

import cuda.tile as ct

from mambatile.ssd.tiles import exp2, hint

ENDS = 512  # of cu_seqlens, read at once


def number_sequences(seq_idx: ct.Array, batch: int, chunk: int, L: int) -> ct.Tile:
    """[L]. Before the first token stands label 0, the initial state's."""
    token = chunk * L + ct.arange(L, dtype=ct.int32)
    restarts = ct.gather(seq_idx, (batch, token)) != ct.gather(seq_idx, (batch, token - 1))
    return ct.cumsum((restarts & (token < seq_idx.shape[1])).astype(ct.int32), axis=0)


def store_marks(marks: ct.Array, row: int, sequence: ct.Tile) -> None:
    ct.store(marks, (row, 0), sequence[None, :], allow_tma=False)


def load_marks(marks: ct.Array, row: int, L: int, latency: int) -> ct.Tile:
    return ct.load(marks, (row, 0), (1, L), latency=hint(latency)).reshape((L,))


def state_share(g: ct.Tile, sequence: ct.Tile | None) -> ct.Tile:
    """What is left, at these tokens, of the state that entered their chunk."""
    return exp2(g) if sequence is None else ct.where(sequence == 0, exp2(g), 0.0)


def count_ended(cu_seqlens: ct.Array, token: int) -> int:
    """How many sequences end before this token. A loop whose bounds come from a sum over a tile is not pipelined."""
    low, high = 0, cu_seqlens.shape[0] - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if ct.load(cu_seqlens, (middle,), ()) <= token else (low, middle - 1)
    return low


def rises(cu_seqlens: ct.Array, length: int) -> ct.Tile:
    """Whether it rises from 0 to at most the length."""
    faults = ct.zeros((ENDS,), ct.int32)
    for part in range(ct.cdiv(cu_seqlens.shape[0] - 1, ENDS)):
        index = part * ENDS + ct.arange(ENDS, dtype=ct.int32)
        begin, end = ct.gather(cu_seqlens, index), ct.gather(cu_seqlens, index + 1)
        wrong = (end < begin) | (end > length) | ((index == 0) & (begin != 0))
        faults = faults + (wrong & (index + 1 < cu_seqlens.shape[0])).astype(ct.int32)
    return ct.sum(faults) == 0
