"""The worker's side of the compile check: recording the real launchers' launches, and compiling them."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Literal

from mambatile.runtime.cute.kernels import CuteKernel
from mambatile.runtime.cute.toolchain import ARCH
from mambatile.runtime.cutile_internals import kernel_function
from mambatile_suites.kernel_checks.compilation.targets import TARGETS, Row

if TYPE_CHECKING:
    from mambatile.runtime.launch import Launch

# An importable function from an architecture to its launches. Kernels cannot be pickled, so each worker calls it.
Source = Callable[[int], "dict[Row, Launch]"]


@cache
def built_in_launches(arch: int) -> "dict[Row, Launch]":
    from mambatile.runtime.launch import Gpu
    from mambatile_suites.core import registry
    from mambatile_suites.core.recording import record

    card, multiprocessors = TARGETS[arch]
    rows, has_cute = {}, arch == ARCH and sys.platform == "linux"
    for case, backends in (each for operator in registry.built_in() for each in operator.compiled.items()):
        launches: list[Launch] = []
        for backend in (each for each in backends if each != "cute" or has_cute):
            record(registry.parse_case(case), backend, Gpu(card, arch, multiprocessors), launches)
        names = [
            e.kernel.name if isinstance(e.kernel, CuteKernel) else kernel_function(e.kernel).__name__ for e in launches
        ]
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
