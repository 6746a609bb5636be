"""Rows packed by `seq_idx`, as the kernels see them. No value in one sequence changes a bit of another.

The host cannot know how many sequences a row has, so the chunks keep their fixed grid and some hold several. `marks` is
the local `seq_idx`, [batch * chunk, token in the chunk]: the number of restarts so far in a token's chunk. So the state
that enters a chunk belongs to the tokens numbered 0. Three rules keep the sequences of a chunk apart:

- Running sums start anew in each.
- A factor of zero selects its term away, since 0 * NaN is NaN.
- A matmul that sums over the tokens cannot select, so `finite` keeps NaN and infinity out of its operands.
"""

import cuda.tile as ct

from mambatile.ssd.tiles import exp2, hint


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


def counted(term: ct.Tile, factor: ct.Tile, PACKED: bool) -> ct.Tile:
    """The term, or zero where its factor is."""
    return ct.where(factor == 0.0, 0.0, term) if PACKED else term


def _summed(first: ct.Tile, its_rank: ct.Tile, second: ct.Tile, rank: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    return _unless_apart(first + second, first, its_rank, second, rank)


def _larger(first: ct.Tile, its_rank: ct.Tile, second: ct.Tile, rank: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    return _unless_apart(ct.maximum(first, second), first, its_rank, second, rank)


def _unless_apart(
    joined: ct.Tile, first: ct.Tile, its_rank: ct.Tile, second: ct.Tile, rank: ct.Tile
) -> tuple[ct.Tile, ct.Tile]:
    """Of two values from different sequences, a scan keeps that of the one which it meets later."""
    return ct.where(its_rank == rank, joined, ct.where(its_rank > rank, first, second)), ct.maximum(its_rank, rank)


def _ranks(sequence: ct.Tile, shape: tuple[int, int], REVERSE: bool) -> ct.Tile:
    return ct.broadcast_to((shape[1] - sequence if REVERSE else sequence)[None, :], shape)


def running_sum(terms: ct.Tile, sequence: ct.Tile | None, REVERSE: bool) -> ct.Tile:
    """Of [H, L] terms, anew in each sequence."""
    return (
        ct.cumsum(terms, axis=1, reverse=REVERSE)
        if sequence is None
        else ct.scan((terms, _ranks(sequence, terms.shape, REVERSE)), 1, _summed, (0.0, -1), reverse=REVERSE)[0]
    )


def running_max(terms: ct.Tile, sequence: ct.Tile, REVERSE: bool) -> ct.Tile:
    return ct.scan((terms, _ranks(sequence, terms.shape, REVERSE)), 1, _larger, (0.0, -1), reverse=REVERSE)[0]
