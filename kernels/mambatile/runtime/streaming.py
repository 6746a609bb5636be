"""Loads and stores for kernels that pass over memory once, with no matmuls.

Gathers compile to plain vector loads that all leave at once. For such kernels `ct.load` compiles to a branch around
each load, and to trips through shared memory wherever two tiles differ in shape or in dtype.
"""

from typing import TypeAlias

import cuda.tile as ct
from torch import Tensor

Int: TypeAlias = ct.Constant[int]
Bool: TypeAlias = ct.Constant[bool]
ABSENT = 0  # in the place of an array that is not read: a number costs a launch less than a tensor


def vector_size(*tensors: Tensor | None) -> int:
    """The elements that one thread can load at once from each of these."""
    return 16 // max([tensor.itemsize for tensor in tensors if tensor is not None])


def columns(shape: tuple[int, ...], V: int) -> ct.Tile:
    """The index along the last axis, at every place of a tile. For kernels whose grid has one axis.

    The compiler lays a gathered tile out by the shape and the alignment of its index. Adding a zero of which it only
    knows that V divides it gives one layout to every dtype.
    """
    return ct.broadcast_to(ct.arange(shape[-1], dtype=ct.int32), shape) + ct.bid(1) * V


def read(array: ct.Array, index: tuple[ct.Tile, ...], RAGGED: bool) -> ct.Tile:
    """In float32. Only with RAGGED may the index leave the array, where it reads zero."""
    return ct.gather(array, index, check_bounds=RAGGED).astype(ct.float32)


def write(array: ct.Array, index: tuple[ct.Tile, ...], tile: ct.Tile, RAGGED: bool) -> None:
    ct.scatter(array, index, tile.astype(array.dtype), check_bounds=RAGGED)
