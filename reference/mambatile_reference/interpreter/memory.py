"""A kernel's arrays, and the ledger of which block touched what."""

from typing import Any, NamedTuple, NoReturn

import cuda.tile as ct
import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from mambatile_reference.interpreter.tile import FLOATS, WHOLE, Data, InterpreterError, Tile, data_of, index_of, unknown

Block = tuple[int, ...]
Region = tuple[slice, ...]
Places = tuple[Data, ...]  # for each axis, the index of each element
DTYPES = {getattr(torch, name): getattr(ct, name) for name in ("float32", "bfloat16", "float16", "int32", "int64")}
DTYPES[torch.bool] = ct.bool_
NOBODY = -1


class Array:
    """A view of a CPU tensor's own memory."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype not in DTYPES:
            unknown(f"arrays of {tensor.dtype} ({name})")
        if tensor.device.type != "cpu":
            raise InterpreterError(f"{name} is on {tensor.device}, and the interpreter takes CPU tensors")
        self.name, self.tensor, self.dtype = name, tensor, DTYPES[tensor.dtype]
        self.shape, self.ndim = tuple(tensor.shape), tensor.ndim
        # NumPy has no bfloat16, but its bits are the upper half of a float32's.
        self._raw = (tensor.detach().view(torch.uint16) if self.dtype == ct.bfloat16 else tensor.detach()).numpy()

    def __getattr__(self, name: str) -> NoReturn:
        unknown(f"Array.{name}")

    def ordered(self, order: str | tuple[int, ...]) -> "Array":
        if order == "C":
            return self
        axes = tuple(reversed(range(self.ndim))) if isinstance(order, str) else order
        return Array(self.name, self.tensor.permute(axes))

    def region(self, index: tuple[int, ...], shape: tuple[int, ...]) -> Region:
        """The part of the tile that lies inside."""
        if not len(index) == len(shape) == self.ndim:
            raise InterpreterError(f"{self.name} has {self.ndim} axes, but the index is {index} and the tile {shape}")
        index = tuple(map(index_of, index))
        spans = [(place * size, size, end) for place, size, end in zip(index, shape, self.shape, strict=True)]
        if any(not 0 <= start < end for start, _, end in spans):
            raise InterpreterError(f"the tile {index} of shape {shape} lies wholly outside {self.name}{self.shape}")
        return tuple(slice(start, min(start + size, end)) for start, size, end in spans)

    def places(self, indices: Any, mask: Tile | bool | None, check_bounds: bool) -> tuple[Places, Data]:
        """The elements that a gather or a scatter touches, and where in its tile they are."""
        tiles = [i if isinstance(i, Tile) else Tile(index_of(i), ct.int32) for i in _as_tuple(indices)]
        if len(tiles) != self.ndim or any(tile.dtype not in (ct.int32, ct.int64) for tile in tiles):
            raise InterpreterError(f"{self.name} needs {self.ndim} integer indices, not {[t.dtype for t in tiles]}")
        axes = np.broadcast_arrays(*(tile.data for tile in tiles))
        inside = np.all([(axis >= 0) & (axis < size) for axis, size in zip(axes, self.shape, strict=True)], axis=0)
        wanted = np.broadcast_to(data_of(True if mask is None else mask, ct.bool_), inside.shape)
        if not check_bounds and (wanted & ~inside).any():
            stray = [int(axis[wanted & ~inside][0]) for axis in axes]
            raise InterpreterError(f"the unchecked index {stray} lies outside {self.name}{self.shape}")
        chosen = wanted & inside
        return tuple(axis[chosen] for axis in axes), np.asarray(chosen)

    def values(self, region: Region | Places) -> Data:
        raw = self._raw[region]
        return (raw.astype(np.uint32) << 16).view(np.float32) if self.dtype == ct.bfloat16 else raw

    def read(self, region: Region, shape: tuple[int, ...], zero_padded: bool) -> Tile:
        inside = self.values(region)
        undetermined: Any = np.float32("nan") if self.dtype in FLOATS else WHOLE[self.dtype](-(2**31))
        data = np.zeros(shape, undetermined.dtype) if zero_padded else np.full(shape, undetermined)
        data[tuple(map(slice, inside.shape))] = inside
        return Tile(data, self.dtype)

    def write(self, region: Region | Places, data: Data, dtype: Any) -> None:
        if dtype != self.dtype:
            raise InterpreterError(f"a tile of {dtype} is stored into {self.name}, which holds {self.dtype}")
        self._raw[region] = data.view(np.uint32) >> 16 if self.dtype == ct.bfloat16 else data

    def slice(self, axis: int, start: int, stop: int) -> "Array":
        start, stop, size = index_of(start), index_of(stop), self.shape[axis]
        if not (0 <= start < size and start <= stop <= size):
            raise InterpreterError(f"the slice {start}:{stop} of axis {axis} is not within {self.name}{self.shape}")
        return Array(self.name, self.tensor.narrow(axis, start, stop - start))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class Access(NamedTuple):
    block: Block
    array: Array
    region: Region | Places


def find_race(writes: list[Access], reads: list[Access]) -> tuple[Block, str] | None:
    """Blocks run in no order, so none may touch what another writes. Arrays that share memory count as one."""
    writers: dict[int, Data] = {}  # by storage, for each two bytes: which of `writes` wrote them

    def marks(array: Array) -> Data:
        storage, halves = array.tensor.untyped_storage(), array.tensor.element_size() // 2
        if storage.data_ptr() not in writers:
            writers[storage.data_ptr()] = np.full(storage.nbytes() // 2, NOBODY, np.int32)
        flat = writers[storage.data_ptr()][int(array.tensor.storage_offset()) * halves :]
        strides = [stride * halves * flat.itemsize for stride in array.tensor.stride()]
        return as_strided(flat, (*array.shape, halves), (*strides, flat.itemsize))

    def clash(access: Access, verb: str) -> tuple[Block, str] | None:
        seen = marks(access.array)[access.region]
        for number in np.unique(seen[seen != NOBODY]):
            if writes[number].block != access.block:
                first = tuple(np.argwhere(seen == number)[0][:-1])
                axes = np.broadcast_arrays(*np.indices(access.array.shape, sparse=True))
                element = [int(axis[access.region][first]) for axis in axes]
                other = f"block {writes[number].block} writes in the same launch"
                return access.block, f"it {verb} {access.array.name}{element}, which {other}"
        return None

    for number, write in enumerate(writes):
        if race := clash(write, "writes"):
            return race
        marks(write.array)[write.region] = number
    for read in reads:
        if read.array.tensor.untyped_storage().data_ptr() in writers and (race := clash(read, "reads")):
            return race
    return None
