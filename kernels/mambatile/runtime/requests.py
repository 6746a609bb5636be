"""The requests of a packed row and their slots in a pool, as the serving kernels read them."""

import cuda.tile as ct

ENDS = 512  # of cu_seqlens, read at once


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
    for part in range(ct.cdiv(cu_seqlens.shape[0], ENDS)):
        index = part * ENDS + ct.arange(ENDS, dtype=ct.int32)
        begin, end = ct.gather(cu_seqlens, index - 1), ct.gather(cu_seqlens, index)
        wrong = (end < begin) | (end > length) | ((index == 0) & (end != 0))
        faults = faults + (wrong & (index < cu_seqlens.shape[0])).astype(ct.int32)
    return ct.sum(faults) == 0


def span_of(cu_seqlens: ct.Array, number: int) -> tuple[int, int]:
    """A request's first token and its end. Past the last request the end is 0."""
    return ct.gather(cu_seqlens, number).astype(ct.int32), ct.gather(cu_seqlens, number + 1).astype(ct.int32)


def slot_at(slots: ct.Array, index: tuple[int, ...], pool: ct.Array, padding: int) -> int:
    """The slot, or -1 for padding, or the pool's size for any index past it."""
    slot = ct.gather(slots, index, padding_value=-1)
    found: int = ct.where(slot == padding, -1, ct.minimum(ct.maximum(slot, -1), pool.shape[0])).astype(ct.int32)
    return found


def is_in(pool: ct.Array, slot: int) -> bool:
    return (slot >= 0) & (slot < pool.shape[0])  # type: ignore[no-any-return]
