"""A kernel's arrays, and the ledger of which block touched what."""

from typing import Any, NamedTuple, NoReturn

import cuda.tile as ct
import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from mambatile_reference.interpreter.tile import FLOATS, Data, InterpreterError, Tile, unknown

Block = tuple[int, ...]
Region = tuple[slice, ...]
DTYPES = {torch.float32: ct.float32, torch.bfloat16: ct.bfloat16, torch.float16: ct.float16, torch.int32: ct.int32}
NOBODY = -1


class Array:
    """A view of a CPU tensor's own memory."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype not in DTYPES:
            unknown(f"arrays of {tensor.dtype} ({name})")
        if tensor.device.type != "cpu":
            raise InterpreterError(f"{name} is on {tensor.device}, and the interpreter takes CPU tensors")
        if max((*tensor.shape, *tensor.stride()), default=0) >= 2**31:
            raise InterpreterError(f"{name} has a size or a stride that does not fit cuTile's 32 bits")
        self.name, self.tensor, self.dtype = name, tensor, DTYPES[tensor.dtype]
        self.shape, self.ndim = tuple(tensor.shape), tensor.ndim
        # NumPy has no bfloat16, but its bits are the upper half of a float32's.
        self._raw = (tensor.detach().view(torch.uint16) if self.dtype == ct.bfloat16 else tensor.detach()).numpy()

    def __getattr__(self, name: str) -> NoReturn:
        unknown(f"Array.{name}")

    def region(self, index: tuple[int, ...], shape: tuple[int, ...]) -> Region:
        """The part of the tile that lies inside."""
        if not len(index) == len(shape) == self.ndim:
            raise InterpreterError(f"{self.name} has {self.ndim} axes, but the index is {index} and the tile {shape}")
        if not all(isinstance(place, int) for place in index):
            unknown("a tile index that was itself loaded")
        spans = [(place * size, size, end) for place, size, end in zip(index, shape, self.shape, strict=True)]
        if any(not 0 <= start < end for start, _, end in spans):
            raise InterpreterError(f"the tile {index} of shape {shape} lies wholly outside {self.name}{self.shape}")
        return tuple(slice(start, min(start + size, end)) for start, size, end in spans)

    def read(self, region: Region, shape: tuple[int, ...], zero_padded: bool) -> Tile:
        inside = self._raw[region]
        if self.dtype == ct.bfloat16:
            inside = (inside.astype(np.uint32) << 16).view(np.float32)
        undetermined: Any = np.float32("nan") if self.dtype in FLOATS else np.int32(-(2**31))
        data = np.zeros(shape, undetermined.dtype) if zero_padded else np.full(shape, undetermined)
        data[tuple(map(slice, inside.shape))] = inside
        return Tile(data, self.dtype)

    def write(self, region: Region, tile: Tile) -> None:
        if tile.dtype != self.dtype:
            raise InterpreterError(f"a tile of {tile.dtype} is stored into {self.name}, which holds {self.dtype}")
        data = tile.data[tuple(slice(part.stop - part.start) for part in region)]
        self._raw[region] = data.view(np.uint32) >> 16 if self.dtype == ct.bfloat16 else data


class Access(NamedTuple):
    block: Block
    array: Array
    region: Region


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
                offsets = np.argwhere(seen == number)[0]
                element = [int(part.start + offset) for part, offset in zip(access.region, offsets, strict=False)]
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
