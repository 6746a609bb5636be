"""The convolution's decode step with `Drafts`. One block takes W channels of one request.

It reads the request's state before it writes any, and each token's x before that token's output, which may take its
place. In a WINDOW the slot holds K - 2 tokens and then all of the last call's, of which some were accepted.
"""

import math

import cuda.tile as ct
from torch import Tensor

from mambatile.conv1d.problem import UpdateProblem
from mambatile.conv1d.strips import Columns, channels_of, flat_if_whole, taps_of
from mambatile.conv1d.update import Config, emit
from mambatile.runtime import draft_slots
from mambatile.runtime.arguments import is_same_memory
from mambatile.runtime.draft_slots import BUFFERED, Routes, destination_of, has, parent_of
from mambatile.runtime.launch import Launch
from mambatile.runtime.requests import is_in
from mambatile.runtime.streaming import ABSENT, Bool, Int, read, write

Place = tuple[int, int, ct.Tile]  # the request's row and first token; the channels


def at_token(array: ct.Array, place: Place, t: int) -> tuple[ct.Tile, ...]:
    return (place[1] + t, place[2]) if array.ndim == 2 else (place[0], place[2], t)


def finish(
    seen: Columns, own: tuple[Columns, ct.Tile], results: tuple[ct.Array, ct.Array], routes: Routes, place: Place,
    position: tuple[int, bool, int], KEPT: int, WINDOW: bool, SILU: bool,
) -> None:  # fmt: skip
    """Write a token's output, and what is kept of the tokens that it has `seen`, by lag."""
    (taps, offset), (y, target), (row, _, channel), (t, is_last, source) = own, results, place, position
    slot = destination_of(routes, row, t, is_last | WINDOW, source, target)
    emit(y, at_token(y, place, t), seen, taps, ct.where(slot < target.shape[0], offset, math.nan), SILU)
    if draft_slots.is_kept(routes, is_last | WINDOW, slot, target):
        if WINDOW:
            write(target, (slot, channel, KEPT - 1 + t), seen[0], True)
            if t == 0:
                for lag in ct.static_iter(range(1, KEPT)):
                    write(target, (slot, channel, KEPT - 1 - lag), seen[lag], True)
        else:
            for lag in ct.static_iter(range(KEPT)):
                at = (slot, t, channel, KEPT - 1 - lag) if has(routes, BUFFERED) else (slot, channel, KEPT - 1 - lag)
                write(target, at, seen[lag], True)


@ct.kernel
def convolve_drafts(
    state: ct.Array, x: ct.Array, weight: ct.Array, y: ct.Array, bias: ct.Array, slots: ct.Array, dst: ct.Array,
    cu_seqlens: ct.Array, accepted: ct.Array, parents: ct.Array, drafts: ct.Array, padding: int, most: int, GIVEN: Int,
    T: Int, TILES: Int, W: Int, K: Int, KEPT: Int, WINDOW: Bool, IN_PLACE: Bool, BIAS: Bool, SILU: Bool,
) -> None:  # fmt: skip
    """KEPT is the number of the state's tokens that are read."""
    row, tile = ct.bid(0) // TILES, ct.bid(0) % TILES
    routes, out = (slots, dst, cu_seqlens, accepted, parents, padding, GIVEN), x if IN_PLACE else y
    first, length, is_inside = draft_slots.tokens_of(routes, row, x, T if T else most)
    place, slot = (row, first, channels_of(tile, W)), draft_slots.source_of(routes, row, state)
    end = KEPT + draft_slots.accepted_of(routes, row) - 1 if WINDOW else KEPT
    own = (taps_of(weight, tile, W, K), read(bias, (place[2],), True) if BIAS else 0.0)
    new: Columns = ()
    for t in ct.static_iter(range(T)):
        new += (ct.gather(x, at_token(x, place, t), mask=t < length).astype(ct.float32),)
    if not (is_in(state, slot) & is_inside & (length > 0) & (length <= most) & (end <= state.shape[2])):
        for t in range(length):
            write(out, at_token(out, place, t), ct.where(slot < 0, 0.0, math.nan), True)
        return

    results = (out, drafts if has(routes, BUFFERED) else state)
    history: Columns = ()  # by lag
    for lag in ct.static_iter(range(KEPT)):
        history += (read(state, (slot, place[2], end - 1 - lag), True),)
    if T:
        for t in ct.static_iter(range(T)):
            history = (new[t],) + history  # noqa: RUF005
            if t < length:
                finish(history, own, results, routes, place, (t, t == length - 1, slot), KEPT, WINDOW, SILU)
        return

    for back in range(length):
        t = node = length - 1 - back
        seen: Columns = ()
        for lag in ct.static_iter(range(KEPT + 1)):
            value = read(x, at_token(x, place, max(node, 0)), True)
            for before in ct.static_iter(range(lag)):
                value = ct.where(node == -1 - before, history[before], value)
            seen, node = seen + (value,), parent_of(routes, row, node)  # noqa: RUF005
        finish(seen, own, results, routes, place, (t, back == 0, slot), KEPT, WINDOW, SILU)


def launch(problem: UpdateProblem, y: Tensor, config: Config) -> Launch:
    state, x, weight, bias, has_silu, _, slots, _, drafts = problem
    (dim, width), is_window, in_place = weight.shape, problem.is_window, is_same_memory(x, y)
    routes, tiles = draft_slots.arguments(slots, drafts, problem.tokens, problem.room), -(-dim // config.channels)
    sizes = (tiles, config.channels, width, width - 1 if is_window else state.shape[2])
    arrays = (state, x, flat_if_whole(weight), ABSENT if in_place else y, ABSENT if bias is None else bias)
    arguments = (*arrays, *routes, *sizes, is_window, in_place, bias is not None, has_silu)
    return Launch(convolve_drafts, (problem.batch * tiles,), arguments, config.occupancy)
