"""The worker's side of the compile check: recording the real launchers' launches, and compiling them."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Literal

import mambatile
from mambatile.runtime.cutile_internals import kernel_function
from mambatile_suites.kernel_checks.compilation.targets import TARGETS, Row

if TYPE_CHECKING:
    from mambatile.runtime.launch import Launch

# An importable function from an architecture to its launches. Kernels cannot be pickled, so each worker calls it.
Source = Callable[[int], "dict[Row, Launch]"]


@cache
def built_in_launches(arch: int) -> "dict[Row, Launch]":
    import torch

    from mambatile.runtime.launch import Gpu, StandIn, standing_in
    from mambatile_suites.core import registry

    card, multiprocessors = TARGETS[arch]
    rows = {}
    for case, backends in (each for operator in registry.built_in() for each in operator.compiled.items()):
        parsed = registry.parse_case(case)
        operator = registry.operator_of(parsed)
        launches: list[Launch] = []
        for backend in backends:
            inputs = operator.make_inputs(parsed, torch.device("meta"))
            recorder = StandIn("meta", Gpu(card, arch, multiprocessors), launches.append)
            with standing_in(recorder), mambatile.backend(backend):
                operator.call(operator.function, inputs)
        names = [kernel_function(launch.kernel).__name__ for launch in launches]
        for index, (name, launch) in enumerate(zip(names, launches, strict=True)):
            earlier = names[:index].count(name)
            rows[Row(arch, case, f"{name}.{earlier + 1}" if earlier else name)] = launch
    return rows


def distinct_launches(source: Source, arch: int) -> list[list[Row]]:
    """The rows, grouped by the cubin that they share."""
    from mambatile.runtime.export import cubin_key

    groups: dict[object, list[Row]] = {}
    for row, launch in _launches(source, arch).items():
        groups.setdefault(cubin_key(launch), []).append(row)
    return list(groups.values())


def compile_row(source: Source, row: Row, output_format: Literal["cubin", "tileir_bytecode"], timeout: float) -> bytes:
    import cuda.tile as ct

    from mambatile.runtime.export import export

    try:
        with ct.compiler_timeout(timeout):
            return export(_launches(source, row.arch)[row], row.arch, output_format)
    except ct.TileCompilerTimeoutError as error:
        cause = error.__context__
        if isinstance(cause, subprocess.TimeoutExpired) and cause.stderr:  # cuTile drops what it printed
            print(cause.stderr.decode(errors="replace"), file=sys.stderr)
        raise TimeoutError(f"tileiras did not finish within {timeout:g} s") from None


def _launches(source: Source, arch: int) -> "dict[Row, Launch]":
    os.environ["MAMBATILE_TUNE"] = "off"  # the built-in policy is what ships, not this user's tuning records
    return source(arch)
