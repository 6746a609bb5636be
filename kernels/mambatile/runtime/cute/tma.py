"""Tiles of 64 rows between global and shared memory. A map is a TMA atom with its coordinates."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute import arch
from cutlass.cute.nvgpu import cpasync

from mambatile.runtime.cute.arrays import ALIGNMENT, Array
from mambatile.runtime.cute.fragments import ROWS, tile_layout


def strides_of(array: Array) -> list[Any]:
    return [cute.assume(stride, divby=ALIGNMENT) for stride in array[2:]]


def tensor_map(array: Array, dtype: Any, layout: Any, columns: int, stores: bool) -> Any:
    """The layout's first axes are a tile's rows and its columns. What lies outside it is loaded as zeros."""
    operation = cpasync.CopyBulkTensorTileS2GOp() if stores else cpasync.CopyBulkTensorTileG2SOp()
    pointer = cute.make_ptr(dtype, array.address, cutlass.AddressSpace.gmem, assumed_align=16)
    tile = cute.select(tile_layout(dtype, columns, 1), [0, 1])
    return tuple(cpasync.make_tiled_tma_atom(operation, cute.make_tensor(pointer, layout), tile, (ROWS, columns)))


def expect(barrier: Int32, size: Any) -> Any:
    """Arrive at a barrier that is to wait for so many bytes, and return it as `load` takes it."""
    pointer = cute.make_ptr(Int64, barrier, cutlass.AddressSpace.smem, assumed_align=8)
    with arch.elect_one():
        arch.mbarrier_arrive_and_expect_tx(pointer, size)
    return pointer


def load(mapped: Any, buffers: Any, slot: Any, origin: tuple[Any, ...], barrier: Any) -> None:
    shared, tile = _views(mapped, buffers, slot, origin)
    cute.copy(mapped[0], tile, shared, tma_bar_ptr=barrier)


def store(mapped: Any, buffers: Any, slot: Any, origin: tuple[Any, ...]) -> None:
    cute.copy(mapped[0], *_views(mapped, buffers, slot, origin))


def prefetch(mapped: Any, buffers: Any, origin: tuple[Any, ...]) -> None:
    """Into the L2 cache."""
    cute.prefetch(mapped[0], _views(mapped, buffers, 0, origin)[1])


def _views(mapped: Any, buffers: Any, slot: Any, origin: tuple[Any, ...]) -> tuple[Any, Any]:
    (atom, coordinates), outer = mapped, len(origin) - 2
    moved = cute.domain_offset(origin, coordinates)
    tile = cute.local_tile(moved, (ROWS, cute.size(buffers.shape[1])), (0, 0, *[None] * outer))
    grouped = cute.group_modes(buffers, 0, 2), cute.group_modes(tile, 0, 2)
    shared, tiles = cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped)
    return shared[None, slot], tiles[(None, *[0] * outer)]
