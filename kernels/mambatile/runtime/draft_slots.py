"""`Drafts`, as the decode steps' kernels read them."""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.drafts import Drafts
from mambatile.runtime.requests import is_in, slot_at, span_of
from mambatile.runtime.streaming import ABSENT

INDEXED, MOVED, PACKED, ACCEPTED, TREE, BUFFERED = (1 << bit for bit in range(6))  # the bits of GIVEN
MOST_UNROLLED = 8  # tokens. All their loads then leave before the first store.
NO_LIMIT = 2**30
# The indices, their destinations, cu_seqlens, num_accepted_tokens, parent_tokens, the padding slot, and GIVEN
Routes = tuple[ct.Array, ct.Array, ct.Array, ct.Array, ct.Array, int, int]


def has(routes: Routes, bit: int) -> bool:
    return routes[6] & bit != 0


def tokens_of(routes: Routes, row: int, x: ct.Array, length: int) -> tuple[int, int, bool]:
    """A request's place along x's axis 0, its number of tokens, and whether cu_seqlens keeps them within x."""
    first, is_inside = row, True
    if has(routes, PACKED):
        begin, end = span_of(routes[2], row)
        size = ct.astype(x.shape[0], ct.int32)
        first, is_inside = min(max(begin, 0), size), (begin >= 0) & (end <= size)
        length = min(end, size) - first
    return first, length, is_inside


def accepted_of(routes: Routes, row: int) -> int:
    return max(1, ct.gather(routes[3], row).astype(ct.int32)) if has(routes, ACCEPTED) else 1


def source_of(routes: Routes, row: int, pool: ct.Array) -> int:
    """As `slot_at`."""
    slots, slot = routes[0], row
    if has(routes, INDEXED):
        if slots.ndim == 2:
            column = accepted_of(routes, row) - 1
            slot = slot_at(slots, (row, column), pool, routes[5])
            slot = ct.where(column < slots.shape[1], slot, ct.astype(pool.shape[0], ct.int32))
        else:
            slot = slot_at(slots, (row,), pool, routes[5])
    return slot


def destination_of(routes: Routes, row: int, t: int, is_last: bool, source: int, target: ct.Array) -> int:
    """The slot of the pool, or the row of draft_states, for the state after token t. -1: it is not kept."""
    slots, slot = routes[1] if has(routes, MOVED) else routes[0], source
    is_wanted = is_last | has(routes, BUFFERED)
    if has(routes, INDEXED | MOVED):
        if slots.ndim == 2:
            slot, is_wanted = slot_at(slots, (row, t), target, routes[5]), True
        elif has(routes, MOVED):
            slot = slot_at(slots, (row,), target, routes[5])
    found: int = ct.where(is_wanted, slot, -1)
    return found


def is_kept(routes: Routes, is_last: bool, destination: int, target: ct.Array) -> bool:
    """Whether a state is written. Of one that goes back to its slot, that is known when the kernel is compiled."""
    is_table = routes[0].ndim == 2 if has(routes, INDEXED) else False
    return is_in(target, destination) if is_table or has(routes, MOVED | BUFFERED) else is_last


def parent_of(routes: Routes, row: int, t: int) -> int:
    """Before the first token stands -1, and so on back."""
    parent = ct.gather(routes[4], (row, t), padding_value=-1) if has(routes, TREE) else -1
    return ct.where((parent >= 0) & (parent < t), parent, t - 1).astype(ct.int32) if has(routes, TREE) else t - 1


def arguments(indices: Tensor | None, drafts: Drafts, tokens: int | None, room: int | None) -> tuple[Any, ...]:
    """Return a kernel's arguments from `slots` to `T`, which is the number of tokens to unroll, or 0 for a loop."""
    dst, padding, cu_seqlens, accepted, parents, buffer = drafts
    arrays = (indices, dst, cu_seqlens, accepted, parents, buffer)
    given = sum([1 << bit for bit, each in enumerate(arrays) if each is not None])
    most = tokens or 1 if cu_seqlens is None else room or NO_LIMIT
    unrolled = most if most <= MOST_UNROLLED and parents is None else 0
    padding = -1 if padding is None or not 0 <= padding < 2**31 else padding
    return *[ABSENT if each is None else each for each in arrays], padding, most, given, unrolled
