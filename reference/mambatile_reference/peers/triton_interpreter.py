"""Triton's interpreter, made fit to run anyone's kernels on a CPU. Every use of its private parts is here."""

import ast
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

MODULE = "triton.runtime.interpreter"
# For launchers that size their grid by the GPU. With one SM they make the fewest blocks.
PROPERTIES = SimpleNamespace(multi_processor_count=1, major=8, minor=0, name="CPU")
BLOCK_COST = 8000  # roughly, in elements of a tile


class LaunchError(BaseException):
    """A kernel was launched inside `without_launches`. No `except Exception` of the caller's is to catch this."""


def is_needed() -> bool:
    return not torch.cuda.is_available()


def choose() -> None:
    """Without a GPU, select the interpreter. Once Triton is imported that is too late, and this does nothing."""
    if is_needed() and "triton.language" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"


def is_chosen() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None


def cannot_run(error: BaseException) -> bool:
    """Return whether a kernel may have failed only on what the interpreter lacks, such as inline PTX or libdevice."""
    is_interpreters, cause = type(error).__name__ == "InterpreterError", error
    while cause.__cause__:
        cause = cause.__cause__
    return is_interpreters and isinstance(cause, NotImplementedError | AttributeError | TypeError)


@contextmanager
def mended() -> Iterator[None]:
    """Give the interpreter, if it is chosen, an autotuner that needs no driver, bfloat16, and stand-ins for the GPU."""
    with ExitStack() as stack:
        if is_chosen():
            for owner, name, value in (*_speed(), *_indices(), *_bfloat16(), *_gpu()):
                stack.enter_context(mock.patch.object(owner, name, value, create=True))
            stack.enter_context(np.errstate(all="ignore"))
        yield


@contextmanager
def without_launches() -> Iterator[None]:
    """Raise LaunchError in the place of the first kernel that the interpreter would run."""
    with mock.patch(f"{MODULE}.GridExecutor.__call__", side_effect=LaunchError) if is_chosen() else nullcontext():
        yield


Patch = tuple[object, str, object]


def _speed() -> Iterator[Patch]:
    """The interpreter swaps Triton's language for its own on every call of a device function. Once a launch will do."""
    from triton.runtime import interpreter

    swap, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    swapped: dict[int, Any] = {}  # by the module of the function

    def once(function: Callable[..., Any]) -> Any:
        if id(function.__globals__) not in swapped:
            swapped[id(function.__globals__)] = swap(function)
        return swapped[id(function.__globals__)]

    def afresh(*arguments: Any, **keywords: Any) -> Any:
        swapped.clear()
        return launch(*arguments, **keywords)

    # Outside Triton's debug mode, its test of each integer operation for overflow is computed and then ignored.
    builder = interpreter.interpreter_builder
    yield builder, "options", replace(builder.options, sanitize_overflow=False)
    yield interpreter, "_patch_lang", once
    yield interpreter.GridExecutor, "__call__", afresh


def _indices() -> Iterator[Patch]:
    from triton.runtime import interpreter

    swap_methods = interpreter._patch_lang_tensor

    def with_index(tensor: type, scope: Any) -> None:  # Triton 3.6 calls int() on an array, which NumPy 2.4 refuses
        swap_methods(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # type: ignore[attr-defined]

    def visit_loop(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        """A compiled loop's counter is a tensor. The interpreter makes one of whatever is assigned."""
        is_range = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func).rpartition(".")[2] == "range"
        if is_range and isinstance(counter := loop.target, ast.Name):
            loop.body.insert(0, ast.copy_location(ast.Assign([counter], ast.Name(counter.id, ast.Load())), counter))
        return transformer.generic_visit(loop)

    yield interpreter, "_patch_lang_tensor", with_index
    yield interpreter.ASTTransformer, "visit_For", visit_loop


def _bfloat16() -> Iterator[Patch]:
    """The interpreter holds bfloat16 as uint16, and then does integer arithmetic on it."""
    import ml_dtypes
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle, bfloat16 = interpreter.InterpreterBuilder, interpreter.TensorHandle, np.dtype(ml_dtypes.bfloat16)
    dtypes, dtype_of, matmul = {tl.bfloat16.name: bfloat16}, interpreter._get_np_dtype, builder.create_dot

    def numpy_dtype(kind: Any) -> Any:
        if kind.scalar.name not in dtypes:
            dtypes[kind.scalar.name] = dtype_of(kind)
        return dtypes[kind.scalar.name]

    def casting(original: Callable[..., Any]) -> Callable[..., Any]:
        def cast(self: Any, source: Any, kind: Any, *rounding: Any) -> Any:
            if source.dtype.scalar.is_bf16() or kind.scalar.is_bf16():
                return handle(source.data.astype(np.float32).astype(numpy_dtype(kind)), kind.scalar)
            return original(self, source, kind, *rounding)

        return cast

    def dot(self: Any, a: Any, b: Any, *others: Any) -> Any:
        wide = (
            handle(each.data.astype(np.float32), tl.float32) if each.data.itemsize == 2 else each for each in (a, b)
        )
        return matmul(self, *wide, *others)

    yield interpreter, "_get_np_dtype", numpy_dtype
    yield builder, "cast_impl", casting(builder.cast_impl)
    yield builder, "create_fp_to_fp", casting(builder.create_fp_to_fp)
    yield builder, "create_dot", dot
    yield builder, "get_bf16", lambda self, value: handle(np.array([value], bfloat16), tl.bfloat16)


def _gpu() -> Iterator[Patch]:
    from triton.runtime.autotuner import Autotuner

    def estimate(tuner: Any, *_: Any, config: Any, grid: Any, **keywords: Any) -> list[float]:
        """Stand in for a timing. The interpreter pays for each block, and for the elements of its tiles."""
        tile = math.prod(size for size in config.kwargs.values() if type(size) is int)
        try:
            blocks = math.prod(grid(tuner.nargs | keywords | config.all_kwargs()) if callable(grid) else grid)
        except KeyError:  # the grid reads what a heuristic has yet to compute
            blocks = 1
        return [blocks * (BLOCK_COST + tile ** (2 / 3))] * 3

    yield Autotuner, "_bench", estimate
    yield torch.cuda, "device", nullcontext
    yield torch.cpu, "device", nullcontext
    yield torch.cuda, "get_device_properties", lambda device=None: PROPERTIES
