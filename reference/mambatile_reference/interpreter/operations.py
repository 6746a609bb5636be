"""The `ct.` functions that our kernels use, under cuTile's names, as one block sees them."""

from collections.abc import Callable, Iterable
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
    elementwise,
    index_of,
    unknown,
)

Index = tuple[int, ...]
Axes = int | tuple[int, ...] | None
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

    def num_tiles(self, array: Array, axis: int, shape: Index) -> int:
        return -(-array.shape[axis] // shape[axis])

    def load(
        self,
        array: Array,
        index: Index,
        shape: Index,
        *,
        order: str | Index = "C",
        padding_mode: Any = ct.PaddingMode.UNDETERMINED,
        latency: int | None = None,
        allow_tma: bool | None = None,
    ) -> Tile:
        if padding_mode not in (ct.PaddingMode.UNDETERMINED, ct.PaddingMode.ZERO):
            unknown(str(padding_mode))
        _check_latency(latency)
        array, sizes = array.ordered(order), shape or (1,) * array.ndim
        region = array.region(index, sizes)
        self._reads.append(Access(self._block, array, region))
        return array.read(region, sizes, zero_padded=padding_mode == ct.PaddingMode.ZERO).reshape(shape)

    def store(
        self,
        array: Array,
        index: Index,
        tile: Operand,
        *,
        order: str | Index = "C",
        latency: int | None = None,
        allow_tma: bool | None = None,
    ) -> None:
        _check_latency(latency)
        array, tile = array.ordered(order), _as_tile(tile, array.dtype)
        data = tile.data.reshape(tile.shape or (1,) * array.ndim)
        region = array.region(index, data.shape)
        self._writes.append(Access(self._block, array, region))
        array.write(region, data[tuple(slice(part.stop - part.start) for part in region)], tile.dtype)

    def gather(
        self,
        array: Array,
        indices: Any,
        *,
        mask: Tile | None = None,
        padding_value: Operand = 0,
        check_bounds: bool = True,
        latency: int | None = None,
    ) -> Tile:
        _check_latency(latency)
        places, chosen = array.places(indices, mask, check_bounds)
        self._reads.append(Access(self._block, array, places))
        data = np.broadcast_to(data_of(padding_value, array.dtype), chosen.shape).copy()
        data[chosen] = array.values(places)
        return Tile(data, array.dtype)

    def scatter(
        self,
        array: Array,
        indices: Any,
        tile: Operand,
        *,
        mask: Tile | None = None,
        check_bounds: bool = True,
        latency: int | None = None,
    ) -> None:
        _check_latency(latency)
        places, chosen = array.places(indices, mask, check_bounds)
        if np.unique(np.ravel_multi_index(places, array.shape)).size < chosen.sum():
            raise InterpreterError(f"one scatter writes an element of {array.name} twice")
        self._writes.append(Access(self._block, array, places))
        tile = _as_tile(tile, array.dtype)
        array.write(places, np.broadcast_to(tile.data, chosen.shape)[chosen], tile.dtype)

    def static_iter(self, iterable: Iterable[Any]) -> list[Any]:
        return list(iterable)

    def full(self, shape: Index, fill_value: Operand, dtype: Any) -> Tile:
        if isinstance(fill_value, Tile) and fill_value.shape:
            raise InterpreterError(f"ct.full needs a scalar, not a tile of shape {fill_value.shape}")
        return Tile(np.full(shape, data_of(fill_value, dtype)), dtype)

    def broadcast_to(self, tile: Tile, shape: Index) -> Tile:
        return Tile(np.broadcast_to(tile.data, shape), tile.dtype)

    def astype(self, value: Operand, dtype: Any) -> Tile:
        return Tile(data_of(value, dtype), dtype)

    def bitcast(self, tile: Tile, dtype: Any) -> Tile:
        if {tile.dtype, dtype} != {ct.float32, ct.int32}:
            unknown(f"ct.bitcast of {tile.dtype} to {dtype}")
        return Tile(tile.data.copy().view(np.int32 if dtype == ct.int32 else np.float32), dtype)

    def reshape(self, tile: Tile, shape: Index) -> Tile:
        return tile.reshape(shape)

    def expand_dims(self, tile: Tile, axis: int) -> Tile:
        return Tile(np.expand_dims(tile.data, axis), tile.dtype)

    def transpose(self, tile: Tile) -> Tile:
        return tile.transpose()

    def permute(self, tile: Tile, axes: Index) -> Tile:
        return tile.permute(axes)

    def cat(self, tiles: tuple[Tile, ...], axis: int) -> Tile:
        if len(tiles) > 2 or tiles[0].dtype != tiles[-1].dtype:
            raise InterpreterError(f"ct.cat joins two tiles of one dtype, not {[tile.dtype for tile in tiles]}")
        return Tile(np.concatenate([tile.data for tile in tiles], axis), tiles[0].dtype)

    def zeros(self, shape: Index, dtype: Any) -> Tile:
        return Tile(np.zeros(shape, np.float32), dtype)

    def ones(self, shape: Index, dtype: Any) -> Tile:
        return Tile(np.ones(shape, np.float32), dtype)

    def arange(self, size: int, *, dtype: Any) -> Tile:
        return Tile(np.arange(size), dtype)

    def extract(self, tile: Tile, index: Index, shape: Index) -> Tile:
        index = tuple(map(index_of, index))
        part = tile.data[tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, shape, strict=True))]
        if part.shape != shape or min(index) < 0:
            raise InterpreterError(f"a tile of shape {tile.shape} has no part {index} of shape {shape}")
        return Tile(part, tile.dtype)

    def where(self, condition: Tile | bool, yes: Operand, no: Operand) -> Tile:
        dtype = common_dtype(yes, no)
        return Tile(np.where(data_of(condition, ct.bool_), data_of(yes, dtype), data_of(no, dtype)), dtype)

    def mma(self, left: Tile, right: Tile, acc: Tile) -> Tile:
        if left.dtype != right.dtype:
            raise InterpreterError(f"ct.mma got operands of {left.dtype} and {right.dtype}")
        if left.dtype not in FLOATS or acc.dtype != ct.float32:
            unknown(f"ct.mma of {left.dtype} into {acc.dtype}")
        if not {left.ndim, right.ndim} <= {2, 3}:
            raise InterpreterError(f"ct.mma needs two or three axes, not the shapes {left.shape} and {right.shape}")
        product = left.data @ right.data
        if product.shape != acc.shape:
            raise InterpreterError(f"ct.mma adds a product of shape {product.shape} to {acc.shape}")
        return Tile(product + acc.data, ct.float32)

    def cumsum(self, tile: Tile, axis: int = 0, *, reverse: bool = False) -> Tile:
        if reverse:
            sums = self.cumsum(Tile(np.flip(tile.data, axis), tile.dtype), axis)
            return Tile(np.flip(sums.data, axis), sums.dtype)
        if tile.dtype == ct.int32:
            return Tile(np.cumsum(tile.data, axis), ct.int32)
        return _in_float32("cumsum", tile, lambda data: _tree_sums(data.swapaxes(0, axis)).swapaxes(0, axis))

    def scan(
        self,
        tiles: tuple[Tile, ...],
        axis: int,
        func: Callable[..., tuple[Tile, ...]],
        identity: tuple[Operand, ...],
        *,
        reverse: bool = False,
    ) -> tuple[Tile, ...]:
        if not isinstance(tiles, tuple):
            unknown("ct.scan of a single tile")
        place, reach = np.indices(tiles[0].shape)[axis], 1
        while reach < (size := tiles[0].shape[axis]):  # in doubling steps, as `cumsum`
            has_partner = place < size - reach if reverse else place >= reach
            partners = (
                Tile(np.where(has_partner, np.roll(tile.data, -reach if reverse else reach, axis), none), tile.dtype)
                for tile, none in zip(tiles, identity, strict=True)
            )
            tiles, reach = func(*partners, *tiles), 2 * reach
        return tiles

    def sum(self, tile: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return _reduced(np.add, tile, axis, keepdims)

    # Like the GPU's instructions, these four prefer a number to NaN.
    def max(self, tile: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return _reduced(np.fmax, tile, axis, keepdims)

    def min(self, tile: Tile, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return _reduced(np.fmin, tile, axis, keepdims)

    def maximum(self, left: Operand, right: Operand) -> Tile:
        return elementwise(np.fmax, left, right)

    def minimum(self, left: Operand, right: Operand) -> Tile:
        return elementwise(np.fmin, left, right)

    def truediv(self, left: Operand, right: Operand, *, rounding_mode: Any = None, flush_to_zero: bool = False) -> Tile:
        if rounding_mode == ct.RoundingMode.APPROX:  # a product with the reciprocal, which is zero past 2^126
            quotient = elementwise(np.multiply, left, _flushed(elementwise(np.divide, 1.0, right)))
        elif rounding_mode in (None, ct.RoundingMode.RN, ct.RoundingMode.FULL):
            quotient = elementwise(np.divide, left, right)
        else:
            unknown(f"ct.truediv with {rounding_mode}")
        return _flushed(quotient) if flush_to_zero else quotient

    def sqrt(self, tile: Tile) -> Tile:
        return _in_float32("sqrt", tile, np.sqrt)

    def rsqrt(self, tile: Tile) -> Tile:
        return _in_float32("rsqrt", tile, lambda data: 1 / np.sqrt(data))

    def tanh(self, tile: Tile, *, rounding_mode: Any = None) -> Tile:
        exact = _in_float32("tanh", tile, np.tanh)
        # The GPU's approximation has a relative error of 2^-11, as rounding to tf32 has.
        return exact.astype(ct.tfloat32).astype(ct.float32) if rounding_mode == ct.RoundingMode.APPROX else exact

    def abs(self, tile: Tile) -> Tile:
        return Tile(np.abs(tile.data), tile.dtype)

    def exp(self, tile: Tile) -> Tile:
        return _in_float32("exp", tile, np.exp)

    def log(self, tile: Tile) -> Tile:
        return _in_float32("log", tile, np.log)

    def log2(self, tile: Tile) -> Tile:
        return _in_float32("log2", tile, np.log2)

    def exp2(self, tile: Tile, *, flush_to_zero: bool = False) -> Tile:
        power = _in_float32("exp2", tile, np.exp2)
        return _flushed(power) if flush_to_zero else power


def _as_tile(value: Operand, dtype: Any) -> Tile:
    return value if isinstance(value, Tile) else Tile(value, dtype)


def _flushed(tile: Tile) -> Tile:
    return _in_float32("flush_to_zero", tile, lambda data: np.where(np.abs(data) < SMALLEST_NORMAL, 0, data))


def _reduced(function: np.ufunc, tile: Tile, axis: Axes, keepdims: bool) -> Tile:
    dtype = ct.int32 if tile.dtype == ct.bool_ else tile.dtype
    if dtype in FLOATS and dtype != ct.float32:
        unknown(f"reductions of {dtype}")
    return Tile(function.reduce(data_of(tile, dtype), axis=axis, keepdims=keepdims), dtype)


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
