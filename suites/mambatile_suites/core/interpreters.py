"""Running a user's Triton and cuTile kernels where there is no GPU."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from mambatile.runtime import toolchain
from mambatile.runtime.launch import Launch
from mambatile_reference.peers import triton_interpreter
from mambatile_reference.peers.triton_interpreter import LaunchError as LaunchError

CUTILE = "mambatile_reference.interpreter"


def choose() -> None:
    """Without a GPU, select both interpreters. A module that is imported before this may keep the real launchers."""
    triton_interpreter.choose()
    _takes_cutile_launches()


@contextmanager
def interpreting() -> Iterator[None]:
    """Stand in for what launchers ask of a GPU."""
    stream = mock.patch.object(torch.cuda, "current_stream", return_value=SimpleNamespace(cuda_stream=0))
    with triton_interpreter.mended(), stream if _takes_cutile_launches() else nullcontext():
        yield


@contextmanager
def without_launches() -> Iterator[None]:
    """Raise LaunchError in the place of the first kernel that an interpreter would run."""
    cutile = mock.patch(f"{CUTILE}.launching.run_launch", side_effect=LaunchError)
    with triton_interpreter.without_launches(), cutile if _takes_cutile_launches() else nullcontext():
        yield


def lacks(error: BaseException) -> str | None:
    """Return what is missing on a CPU, if a sound kernel could have raised this there."""
    if not triton_interpreter.is_needed():
        return None
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if triton_interpreter.cannot_run(error):
        return "Triton's interpreter cannot run it, and a GPU may"
    if _takes_cutile_launches() and any(name.startswith(CUTILE) for name in modules):
        from mambatile_reference.interpreter.tile import InterpreterError, UnknownOperationError

        if isinstance(error, UnknownOperationError) or not isinstance(error, InterpreterError):
            return "The cuTile interpreter cannot run it, and a GPU may"
    return "It asks for a GPU, and there is none" if "torch.cuda" in modules else None


@cache
def _takes_cutile_launches() -> bool:
    if not triton_interpreter.is_needed() or toolchain.cutile_problem():
        return False
    import cuda.tile as ct

    from mambatile_reference.interpreter import launching

    def launch(stream: object, grid: tuple[int, ...], kernel: Any, arguments: tuple[Any, ...], /) -> None:
        launching.run_launch(Launch(kernel, tuple(grid), tuple(arguments)))

    ct.launch = launch
    return True
