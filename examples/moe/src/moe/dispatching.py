"""Dispatch: a stable counting sort of the tokens' choices by expert, and a copy of each token's row to its places.

Each expert is a bin, and padding is one more. No kernel has an atomic operation, so the same inputs give the same bits.
"""

import cuda.tile as ct
from torch import Tensor

from moe.launching import Int, check_matrix, launch, next_power_of_2

FEW = 1024  # up to so many choices, every block can afford to read them all
CHUNK, BINS, SCAN = 64, 64, 2048  # the tiles of the sort: choices, bins, and chunks


def dispatch(x: Tensor, choices: Tensor, experts: int, piece: int = 4096) -> tuple[Tensor, Tensor, Tensor]:
    """Gather each token's row into the order of its experts.

    Args:
        x: (tokens, hidden).
        choices: (tokens, top), int32. A number outside range(experts) is padding.
        experts: how many there are.
        piece: the most channels that a block moves at once.

    Returns:
        rows: (tokens * top, hidden), by expert and then by token. Padding comes last, as zeros.
        offsets: (experts + 1,), int32. Expert e has rows[offsets[e] : offsets[e + 1]].
        places: (tokens, top), int32: each choice's row. That of padding is ~row, and so negative.
    """
    check_matrix("x", x)
    check_matrix("choices", choices, is_index=True)
    (tokens, hidden), top, count = x.shape, choices.shape[1], choices.numel()
    if len(choices) != tokens or not 1 <= experts < 2**20:
        raise ValueError(f"x has {tokens} tokens and choices {len(choices)}, for {experts} experts.")
    rows, places = x.new_empty(count, hidden), choices.new_empty(count)
    check_matrix("The result", rows)
    if not count:
        return rows, choices.new_zeros(experts + 1), places.view(tokens, top)
    offsets, flat = choices.new_empty(experts + 1), choices.reshape(count)
    width = min(piece, next_power_of_2(hidden))
    pieces = -(-hidden // width)
    if count <= FEW:
        tile = max(32, next_power_of_2(count))
        blocks = count + -(-(experts + 1) // 8)
        launch(rank_and_copy, blocks, x, flat, rows, offsets, places, experts, top, pieces, tile, 8, width)
    else:
        chunks = -(-count // CHUNK)
        counts, totals = choices.new_empty(experts + 1, chunks), choices.new_empty(experts + 1)
        ranks = choices.new_empty(count)
        launch(count_chunk, chunks, flat, counts, ranks, experts, CHUNK, BINS)
        launch(scan_bin, experts + 1, counts, totals, SCAN)
        launch(scan_totals, 1, totals, offsets, 256)
        sorting = (flat, ranks, counts, offsets)
        launch(copy_token, tokens * pieces, x, *sorting, rows, places, experts, pieces, top, CHUNK, width)
    return rows, offsets, places.view(tokens, top)


def bins_at(choices: ct.Array, index: ct.Tile, experts: int) -> ct.Tile:
    """Padding is in the bin `experts`, and an index past the end in the one after that."""
    choice = ct.gather(choices, index)
    own = ct.where((choice < 0) | (choice >= experts), experts, choice)
    return ct.where(index < choices.shape[0], own, experts + 1)


def ones(mask: ct.Tile) -> ct.Tile:
    return mask.astype(ct.int32)


@ct.kernel
def rank_and_copy(
    x: ct.Array, choices: ct.Array, rows: ct.Array, offsets: ct.Array, places: ct.Array,
    experts: int, top: int, pieces: int, N: Int, B: Int, W: Int,
) -> None:  # fmt: skip
    """For few tokens, in one launch. A block takes one choice, whose row is the number that sort before it."""
    own, index = ct.bid(0), ct.arange(N, dtype=ct.int32)
    bins = bins_at(choices, index, experts)
    if own < choices.shape[0]:
        column = ct.arange(W, dtype=ct.int32)
        values = ct.gather(x, (own // top, column))  # under way while the row is counted
        its = bins_at(choices, ct.full((), own, ct.int32), experts)
        row = ct.sum(ones((bins < its) | ((bins == its) & (index < own))))
        ct.scatter(places, own, ct.where(its < experts, row, -1 - row))
        ct.scatter(rows, (row, column), ct.where(its < experts, values, 0))
        for later in range(1, pieces):
            values = ct.gather(x, (own // top, later * W + column))
            ct.scatter(rows, (row, later * W + column), ct.where(its < experts, values, 0))
    else:  # the last blocks take B offsets each
        some = (own - choices.shape[0]) * B + ct.arange(B, dtype=ct.int32)
        ct.scatter(offsets, some, ct.sum(ones(bins[None, :] < some[:, None]), 1))


@ct.kernel
def count_chunk(choices: ct.Array, counts: ct.Array, ranks: ct.Array, experts: int, C: Int, B: Int) -> None:
    """counts[bin, chunk] = how many of the chunk's choices are in the bin. A choice's rank is its place among them."""
    index = ct.bid(0) * C + ct.arange(C, dtype=ct.int32)
    bins = bins_at(choices, index, experts)
    ct.scatter(ranks, index, ct.sum(ones((bins[None, :] == bins[:, None]) & (index[None, :] < index[:, None])), 1))
    for first in range(0, experts + 1, B):
        some = first + ct.arange(B, dtype=ct.int32)
        ct.scatter(counts, (some, ct.bid(0)), ct.sum(ones(bins[None, :] == some[:, None]), 1))


@ct.kernel
def scan_bin(counts: ct.Array, totals: ct.Array, S: Int) -> None:
    """Replace a bin's counts by the sums of those before them."""
    total = ct.zeros((), ct.int32)
    for first in range(0, counts.shape[1], S):
        at = (ct.bid(0), first + ct.arange(S, dtype=ct.int32))
        own = ct.gather(counts, at)
        ct.scatter(counts, at, total + ct.cumsum(own) - own)
        total = total + ct.sum(own)
    ct.scatter(totals, ct.bid(0), total)


@ct.kernel
def scan_totals(totals: ct.Array, offsets: ct.Array, B: Int) -> None:
    lower = ct.zeros((), ct.int32)
    for first in range(0, totals.shape[0], B):
        some = first + ct.arange(B, dtype=ct.int32)
        total = ct.gather(totals, some)
        ct.scatter(offsets, some, lower + ct.cumsum(total) - total)
        lower = lower + ct.sum(total)


@ct.kernel
def copy_token(
    x: ct.Array, choices: ct.Array, ranks: ct.Array, before: ct.Array, offsets: ct.Array, rows: ct.Array,
    places: ct.Array, experts: int, pieces: int, TOP: Int, C: Int, W: Int,
) -> None:  # fmt: skip
    """A piece of a token is read once, and written for each of its choices.

    A choice's row follows the lower bins, its own bin in earlier chunks, and its own bin in its chunk.
    """
    token, piece = ct.bid(0) // pieces, ct.bid(0) % pieces
    column = piece * W + ct.arange(W, dtype=ct.int32)
    values = ct.gather(x, (token, column))
    found: tuple[tuple[ct.Tile, ct.Tile], ...] = ()
    for choice in ct.static_iter(range(TOP)):
        index = ct.full((), token * TOP + choice, ct.int32)
        its = bins_at(choices, index, experts)
        row = ct.gather(offsets, its) + ct.gather(before, (its, index // C)) + ct.gather(ranks, index)
        found += ((row, its < experts),)
    for row, is_real in ct.static_iter(found):
        ct.scatter(rows, (row, column), ct.where(is_real, values, 0))
    if piece == 0:
        for choice in ct.static_iter(range(TOP)):
            row, is_real = found[choice]
            ct.scatter(places, token * TOP + choice, ct.where(is_real, row, -1 - row))
