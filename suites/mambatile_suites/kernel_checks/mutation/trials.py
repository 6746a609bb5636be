"""The suite's cases on the interpreter, with the kernels traced or mutated. This runs in a worker process."""

import importlib
import inspect
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import pytest

from mambatile.runtime.cutile_internals import kernel_function
from mambatile_suites.check.examine import Depth
from mambatile_suites.check.subject import Subject, examine
from mambatile_suites.core.case import NamedCase

Place = tuple[str, str, int]  # module, function and line
Change = tuple[str, str, str]  # module, function and its new source


class Trial(NamedTuple):
    subject: Subject
    case: NamedCase
    depth: Depth = Depth.ONE_CALL


class Trace(NamedTuple):
    fault: str | None
    seconds: float
    places: set[Place]


def trace(trial: Trial) -> Trace:
    """Which lines run inside kernels. Those, and not the launchers, are what is mutated."""
    places: set[Place] = set()

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        places.add((frame.f_globals["__name__"], frame.f_code.co_name, frame.f_lineno))
        return on_line

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        caller = frame.f_back
        if not caller or not frame.f_globals.get("__name__", "").startswith("mambatile."):
            return None
        is_kernel = caller.f_code.co_name == "run_launch" and "cutile_internals" not in frame.f_code.co_filename
        return on_line if is_kernel or caller.f_trace else None

    start = time.process_time()
    sys.settrace(on_call)
    try:
        found = examine(*trial, False)
    finally:
        sys.settrace(None)
    return Trace(found.fault or found.unsupported, time.process_time() - start, places)


def fault_of(change: Change, trial: Trial) -> str | None:
    with _applied(*change):
        return examine(*trial, False).fault


def fails(change: Change, test: str) -> bool:
    """Whether one of the project's own tests does."""
    with _applied(*change):
        status = pytest.main(["-x", "-q", "-p", "no:cacheprovider", test])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest could not run {test}. Run this in the root of a checkout.")
    return status == pytest.ExitCode.TESTS_FAILED


@contextmanager
def _applied(module: str, name: str, source: str) -> Iterator[None]:
    function = getattr(importlib.import_module(module), name)
    function = function if inspect.isfunction(function) else kernel_function(function)
    compiled = compile(source, function.__code__.co_filename, "exec")
    [mutated] = (each for each in compiled.co_consts if isinstance(each, CodeType) and each.co_name == name)
    original, function.__code__ = function.__code__, mutated
    try:
        yield
    finally:
        function.__code__ = original
