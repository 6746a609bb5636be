"""A tile: NumPy data that always holds values of its cuTile dtype."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import cuda.tile as ct
import numpy as np
from numpy.typing import NDArray

Data: TypeAlias = NDArray[Any]
Operand: TypeAlias = "Tile | int | float | bool"
FLOATS = (ct.float32, ct.bfloat16, ct.float16, ct.tfloat32)


class InterpreterError(RuntimeError):
    """The kernel did something that is undefined on a GPU, or that the interpreter does not know."""


def unknown(what: str) -> NoReturn:
    raise InterpreterError(f"the interpreter does not implement {what}; add it to mambatile_reference.interpreter")


def rounded(values: Any, dtype: Any) -> Data:
    """Every float type is held in float32."""
    if dtype in (ct.int32, ct.bool_):
        return np.asarray(values).astype(np.int32 if dtype == ct.int32 else np.bool_)
    if dtype not in FLOATS:
        unknown(f"the dtype {dtype}")
    data = np.asarray(values, dtype=np.float32)
    if dtype == ct.float16:
        return data.astype(np.float16).astype(np.float32)
    if dtype == ct.float32:
        return data
    dropped = 16 if dtype == ct.bfloat16 else 13  # bits of the significand; to nearest, ties to even
    bits = data.view(np.uint32)
    bits = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped << dropped
    return np.where(np.isnan(data), data, bits.view(np.float32))


def common_dtype(*operands: Operand) -> Any:
    """A Python number takes the tile's type, and the only mix of float types is with float32."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Tile)}
    floats = dtypes.intersection(FLOATS)
    if ct.tfloat32 in floats or floats == {ct.bfloat16, ct.float16}:
        raise InterpreterError(f"cuTile has no arithmetic on {' and '.join(sorted(map(str, floats)))}")
    if floats:
        return floats.pop() if len(floats) == 1 else ct.float32
    if any(isinstance(operand, float) for operand in operands):
        return ct.float32
    return ct.bool_ if dtypes == {ct.bool_} else ct.int32


def data_of(operand: Operand, dtype: Any) -> Data:
    return rounded(operand.data if isinstance(operand, Tile) else operand, dtype)


def _binary(function: Callable[[Data, Data], Any], result: Any = None, flip: bool = False) -> Callable[..., "Tile"]:
    def method(tile: "Tile", other: Operand) -> "Tile":
        dtype = common_dtype(tile, other)
        if function is np.divide and dtype not in FLOATS:
            dtype = ct.float32
        left, right = data_of(tile, dtype), data_of(other, dtype)
        return Tile(function(right, left) if flip else function(left, right), result or dtype)

    return method


def _refuse(operator: str) -> Callable[..., NoReturn]:
    return lambda *_: unknown(f"the operator {operator} on tiles")


class Tile:
    def __init__(self, values: Any, dtype: Any) -> None:
        self.data, self.dtype = rounded(values, dtype), dtype
        if any(size < 1 or size & (size - 1) for size in self.shape):
            raise InterpreterError(f"a tile has the shape {self.shape}, but its sizes must be powers of two")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def astype(self, dtype: Any) -> "Tile":
        return Tile(self.data, dtype)

    def reshape(self, shape: tuple[int, ...]) -> "Tile":
        return Tile(self.data.reshape(shape), self.dtype)

    def transpose(self) -> "Tile":
        if self.data.ndim != 2:
            raise InterpreterError(f"transpose() needs two axes, but the tile has the shape {self.shape}")
        return Tile(self.data.T, self.dtype)

    def __getitem__(self, index: Any) -> "Tile":
        if any(part not in (None, slice(None)) for part in (index if isinstance(index, tuple) else (index,))):
            raise InterpreterError("a tile can only be indexed with : and None; use ct.extract")
        return Tile(self.data[index], self.dtype)

    def __bool__(self) -> bool:
        if self.shape:
            raise InterpreterError(f"a condition must be a scalar, but it has the shape {self.shape}")
        return bool(self.data)

    def __neg__(self) -> "Tile":
        return Tile(-self.data, self.dtype)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        unknown(f"Tile.{name}")

    __add__ = __radd__ = _binary(np.add)
    __mul__ = __rmul__ = _binary(np.multiply)
    __sub__, __rsub__ = _binary(np.subtract), _binary(np.subtract, flip=True)
    __truediv__, __rtruediv__ = _binary(np.divide), _binary(np.divide, flip=True)
    __lt__, __le__ = _binary(np.less, ct.bool_), _binary(np.less_equal, ct.bool_)
    __gt__, __ge__ = _binary(np.greater, ct.bool_), _binary(np.greater_equal, ct.bool_)
    __eq__, __ne__ = _binary(np.equal, ct.bool_), _binary(np.not_equal, ct.bool_)  # type: ignore[assignment]
    __floordiv__, __mod__, __pow__, __matmul__ = map(_refuse, ("//", "%", "**", "@"))
    __and__, __or__, __xor__, __invert__ = map(_refuse, "&|^~")
