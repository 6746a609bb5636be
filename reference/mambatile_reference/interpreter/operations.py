"""The `ct.` functions that our kernels use, under cuTile's names, as one block sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import numpy as np

from mambatile_reference.interpreter.memory import Access, Array, Block
from mambatile_reference.interpreter.tile import (
    FLOATS,
    Data,
    InterpreterError,
    Operand,
    Tile,
    common_dtype,
    data_of,
    unknown,
)

Index = tuple[int, ...]
SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


@dataclass
class Operations:
    _grid: Block
    _block: Block
    _reads: list[Access]
    _writes: list[Access]

    def bid(self, axis: int) -> int:
        return (*self._block, 0, 0)[axis]

    def num_blocks(self, axis: int) -> int:
        return (*self._grid, 1, 1)[axis]

    def load(
        self,
        array: Array,
        index: Index,
        shape: Index,
        *,
        padding_mode: Any = ct.PaddingMode.UNDETERMINED,
        latency: int | None = None,
    ) -> Tile:
        if padding_mode not in (ct.PaddingMode.UNDETERMINED, ct.PaddingMode.ZERO):
            unknown(str(padding_mode))
        _check_latency(latency)
        region = array.region(index, shape)
        self._reads.append(Access(self._block, array, region))
        return array.read(region, shape, zero_padded=padding_mode == ct.PaddingMode.ZERO)

    def store(self, array: Array, index: Index, tile: Tile, *, latency: int | None = None) -> None:
        _check_latency(latency)
        region = array.region(index, tile.shape)
        self._writes.append(Access(self._block, array, region))
        array.write(region, tile)

    def zeros(self, shape: Index, dtype: Any) -> Tile:
        return Tile(np.zeros(shape, np.float32), dtype)

    def arange(self, size: int, *, dtype: Any) -> Tile:
        return Tile(np.arange(size), dtype)

    def extract(self, tile: Tile, index: Index, shape: Index) -> Tile:
        part = tile.data[tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, shape, strict=True))]
        if part.shape != shape or min(index) < 0:
            raise InterpreterError(f"a tile of shape {tile.shape} has no part {index} of shape {shape}")
        return Tile(part, tile.dtype)

    def where(self, condition: Tile, yes: Operand, no: Operand) -> Tile:
        dtype = common_dtype(yes, no)
        return Tile(np.where(condition.data, data_of(yes, dtype), data_of(no, dtype)), dtype)

    def mma(self, left: Tile, right: Tile, acc: Tile) -> Tile:
        if left.dtype != right.dtype:
            raise InterpreterError(f"ct.mma got operands of {left.dtype} and {right.dtype}")
        if left.dtype not in FLOATS or acc.dtype != ct.float32:
            unknown(f"ct.mma of {left.dtype} into {acc.dtype}")
        product = left.data @ right.data
        if product.shape != acc.shape:
            raise InterpreterError(f"ct.mma adds a product of shape {product.shape} to {acc.shape}")
        return Tile(product + acc.data, ct.float32)

    def cumsum(self, tile: Tile, axis: int = 0) -> Tile:
        return _in_float32("cumsum", tile, lambda data: _tree_sums(data.swapaxes(0, axis)).swapaxes(0, axis))

    def abs(self, tile: Tile) -> Tile:
        return Tile(np.abs(tile.data), tile.dtype)

    def exp(self, tile: Tile) -> Tile:
        return _in_float32("exp", tile, np.exp)

    def log(self, tile: Tile) -> Tile:
        return _in_float32("log", tile, np.log)

    def exp2(self, tile: Tile, *, flush_to_zero: bool = False) -> Tile:
        power = _in_float32("exp2", tile, np.exp2)
        return Tile(np.where(power.data < SMALLEST_NORMAL, 0, power.data), ct.float32) if flush_to_zero else power


def _in_float32(name: str, tile: Tile, function: Callable[[Data], Data]) -> Tile:
    if tile.dtype != ct.float32:
        unknown(f"ct.{name} of {tile.dtype}")
    return Tile(function(tile.data), ct.float32)


def _tree_sums(data: Data) -> Data:
    """Running sums in doubling steps, as threads form them. Unlike a loop's, their rounding is not monotonic."""
    sums, reach = data.copy(), 1
    while reach < len(sums):
        sums[reach:] = sums[reach:] + sums[:-reach]
        reach *= 2
    return sums


def _check_latency(latency: int | None) -> None:
    if latency is not None and not 1 <= latency <= 10:
        raise InterpreterError(f"the latency hint is {latency}, but it must be 1 to 10")
