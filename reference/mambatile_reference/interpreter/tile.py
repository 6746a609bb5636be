"""A tile: NumPy data that always holds values of its cuTile dtype."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import cuda.tile as ct
import numpy as np
from numpy.typing import NDArray

Data: TypeAlias = NDArray[Any]
Operand: TypeAlias = "Tile | int | float | bool"
FLOATS = (ct.float32, ct.bfloat16, ct.float16, ct.tfloat32)
WHOLE = {ct.int64: np.int64, ct.int32: np.int32, ct.bool_: np.bool_}  # in the order in which they win a mix


class InterpreterError(RuntimeError):
    """The kernel did something that is undefined on a GPU, or that the interpreter does not know."""


class UnknownOperationError(InterpreterError):
    """The latter, which need not be the kernel's fault."""


def unknown(what: str) -> NoReturn:
    raise UnknownOperationError(f"the interpreter does not implement {what}; add it to mambatile_reference.interpreter")


def rounded(values: Any, dtype: Any) -> Data:
    """Every float type is held in float32."""
    if dtype in WHOLE:
        return np.asarray(values).astype(WHOLE[dtype])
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
    dtypes |= {ct.int32 for operand in operands if type(operand) is int}
    return next((dtype for dtype in WHOLE if dtype in dtypes), ct.bool_)


def data_of(operand: Operand, dtype: Any) -> Data:
    return rounded(operand.data if isinstance(operand, Tile) else operand, dtype)


def index_of(value: "Tile | int") -> int:
    if isinstance(value, float):
        raise InterpreterError(f"an index or a loop's bound must be one integer, not the float {value}")
    if not isinstance(value, Tile):
        return value
    if value.shape or value.dtype not in (ct.int32, ct.int64):
        raise InterpreterError(f"an index or a loop's bound must be one integer, not {value.dtype}{value.shape}")
    return int(value.data)


def elementwise(function: Callable[[Data, Data], Any], left: Operand, right: Operand, result: Any = None) -> "Tile":
    dtype = common_dtype(left, right)
    if function is np.divide and dtype not in FLOATS:
        dtype = ct.float32
    if function in (np.floor_divide, np.mod, np.bitwise_and, np.bitwise_or) and dtype in FLOATS:
        unknown(f"{function.__name__} of {dtype}")
    if function in (np.floor_divide, np.mod) and not data_of(right, dtype).all():
        raise InterpreterError("an integer is divided by zero")
    return Tile(function(data_of(left, dtype), data_of(right, dtype)), result or dtype)


def _binary(function: Callable[[Data, Data], Any], result: Any = None) -> Callable[..., "Tile"]:
    return lambda tile, other: elementwise(function, tile, other, result)


def _reflected(function: Callable[[Data, Data], Any]) -> Callable[..., "Tile"]:
    return lambda tile, other: elementwise(function, other, tile)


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

    @property
    def ndim(self) -> int:
        return self.data.ndim

    def astype(self, dtype: Any) -> "Tile":
        return Tile(self.data, dtype)

    def reshape(self, shape: tuple[int, ...]) -> "Tile":
        return Tile(self.data.reshape(shape), self.dtype)

    def item(self) -> "Tile":
        if self.data.size != 1:
            raise InterpreterError(f"item() needs one element, but the tile has the shape {self.shape}")
        return self.reshape(())

    def permute(self, axes: tuple[int, ...]) -> "Tile":
        if sorted(axis + self.ndim * (axis < 0) for axis in axes) != list(range(self.ndim)):
            raise InterpreterError(f"{axes} is no order of the axes of a tile of shape {self.shape}")
        return Tile(self.data.transpose(axes), self.dtype)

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

    def __index__(self) -> int:
        if self.dtype == ct.int64:
            raise InterpreterError("a loop's bound must be an int32; tileiras refuses an int64")
        return index_of(self)

    def __invert__(self) -> "Tile":
        if self.dtype in FLOATS:
            raise InterpreterError(f"cuTile has no ~ on {self.dtype}")
        return Tile(~self.data, self.dtype)

    def __neg__(self) -> "Tile":
        return elementwise(np.multiply, self, -1)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        unknown(f"Tile.{name}")

    __add__ = __radd__ = _binary(np.add)
    __mul__ = __rmul__ = _binary(np.multiply)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __lt__, __le__ = _binary(np.less, ct.bool_), _binary(np.less_equal, ct.bool_)
    __gt__, __ge__ = _binary(np.greater, ct.bool_), _binary(np.greater_equal, ct.bool_)
    __eq__, __ne__ = _binary(np.equal, ct.bool_), _binary(np.not_equal, ct.bool_)  # type: ignore[assignment]
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.mod), _reflected(np.mod)
    __and__ = __rand__ = _binary(np.bitwise_and)
    __or__ = __ror__ = _binary(np.bitwise_or)
    __pow__, __matmul__, __xor__ = map(_refuse, ("**", "@", "^"))
