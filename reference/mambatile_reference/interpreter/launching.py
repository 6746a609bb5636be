"""Running a launch block by block, and putting that in a GPU's place."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import cuda.tile as ct
import numpy as np
import torch

from mambatile.runtime.cutile_internals import constant_parameters, handle_operations, kernel_function, wide_parameters
from mambatile.runtime.launch import Gpu, Launch, StandIn, standing_in
from mambatile.runtime.poison import PoisonedMemory
from mambatile_reference.interpreter.memory import Access, Array, find_race
from mambatile_reference.interpreter.operations import Operations
from mambatile_reference.interpreter.tile import InterpreterError, Tile, unknown


@contextmanager
def interpret(arch: int = 90, multiprocessors: int = 132) -> Iterator[None]:
    """On this thread, run the cuTile backends on CPU tensors, with the built-in policy of the GPU described.

    New uninitialised tensors hold NaN meanwhile, so that output which no block writes shows.
    """
    with standing_in(StandIn("cpu", Gpu("interpreter", arch, multiprocessors), run_launch)), PoisonedMemory():
        yield


def run_launch(launch: Launch) -> None:
    function = kernel_function(launch.kernel)
    names = inspect.signature(function).parameters
    if not 1 <= len(launch.grid) <= 3 or min(launch.grid) < 1 or len(names) != len(launch.arguments):
        given = f"{len(launch.arguments)} of its {len(names)} arguments"
        raise InterpreterError(f"{function.__name__} was launched on the grid {launch.grid} with {given}")
    reads: list[Access] = []
    writes: list[Access] = []
    where = function.__name__
    try:
        parameters = zip(
            names, launch.arguments, constant_parameters(launch.kernel), wide_parameters(launch.kernel), strict=True
        )
        arguments = [value if constant else _argument(name, value, wide) for name, value, constant, wide in parameters]
        for block in itertools.product(*map(range, launch.grid)):
            where = f"{function.__name__}, block {block}"
            operations = Operations(launch.grid, block, reads, writes)
            with handle_operations(partial(_perform, operations)), np.errstate(all="ignore"):
                function(*arguments)
    except InterpreterError as error:
        error.args = (f"{where}: {error}",)
        raise
    if race := find_race(writes, reads):
        raise InterpreterError(f"{function.__name__}, block {race[0]}: {race[1]}")


def _argument(name: str, value: Any, is_wide: bool) -> Any:
    if isinstance(value, torch.Tensor):
        if not is_wide and max((*value.shape, *value.stride()), default=0) >= 2**31:
            raise InterpreterError(f"{name} has a size or a stride that does not fit cuTile's 32 bits")
        return Array(name, value)
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return Tile(value, ct.float32)
    if not isinstance(value, int):
        unknown(f"arguments of type {type(value).__name__} ({name})")
    if not -(2**31) <= value < 2**31:
        raise InterpreterError(f"{name} is {value}, which does not fit cuTile's 32 bits")
    return value


def _perform(operations: Operations, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not hasattr(Operations, name):
        unknown(f"ct.{name}")
    if strange := kwargs.keys() - _keywords(name):
        unknown(f"ct.{name} with {', '.join(sorted(strange))}")
    return getattr(operations, name)(*args, **kwargs)


@cache
def _keywords(name: str) -> set[str]:
    return set(inspect.signature(getattr(Operations, name)).parameters)
