"""A CuTe DSL kernel as a value, and its way from source through the disk cache to a launch.

CuTe DSL is imported only when a kernel is first needed.
"""

import hashlib
import os
import shlex
import tempfile
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from mambatile.runtime.atomic import write_bytes
from mambatile.runtime.cache import cache_root
from mambatile.runtime.cute.toolchain import builds, compiler_options

WATCHDOG = "MAMBATILE_CUTE_WATCHDOG"
SYMBOL = "launch"

_compiling = Lock()  # CuTe DSL traces through global state
_started: dict[tuple["CuteKernel", int], Callable[..., None]] = {}
_failures: list[str] = []


@dataclass(frozen=True)
class CuteKernel:
    """`module` has a `launch` in CuTe DSL, and `signature()`: samples of its arguments. It may have `PTXAS_OPTIONS`.

    `launch` takes those, the number of blocks, the stream, this configuration, and whether its waits have a watchdog.
    """

    name: str
    module: str
    config: Hashable
    bind: Callable[..., tuple[Any, ...]] = field(repr=False, compare=False)  # from a `Launch`'s arguments to those


def start(kernel: CuteKernel, device: int, arguments: tuple[Any, ...]) -> None:
    """Call the kernel's `launch`, with its arguments up to the stream.

    A first launch loads the kernel onto the device. If that fails, CuTe DSL 4.6.3 spins for ever in the next one.
    """
    if launch := _started.get((kernel, device)):
        return launch(*arguments)
    launch = launcher(kernel)
    with _compiling:
        if _failures:
            raise RuntimeError(
                f"CuTe DSL cannot load a kernel after one has failed: {_failures[0]} "
                "Restart the process, or set MAMBATILE_BACKEND=cutile."
            )
        try:
            launch(*arguments)
        except RuntimeError as error:
            _failures.append(str(error))
            raise
    _started[kernel, device] = launch
    return None


@cache
def launcher(kernel: CuteKernel) -> Callable[..., None]:
    """Return the kernel's `launch`, up to the stream. It is compiled unless the disk has it."""
    import cutlass.cute as cute

    path = cache_root() / "cute" / f"{kernel.name}-{digest(kernel)}.o"
    with _compiling, tempfile.TemporaryDirectory() as folder:
        if not os.access(path, os.R_OK):
            made = Path(folder, path.name)
            _compile(kernel, "").export_to_c(str(made), SYMBOL)
            with suppress(OSError):  # then the next process compiles it again
                write_bytes(path, made.read_bytes())
            path = made
        found: Callable[..., None] = cute.runtime.load_module(str(path), enable_tvm_ffi=True)[SYMBOL]
    return found


def compiled_as(kernel: CuteKernel, suffix: Literal["cubin", "ptx"]) -> bytes:
    """Compile it anew, with or without a GPU."""
    with _compiling, tempfile.TemporaryDirectory() as folder:
        _compile(kernel, f"--keep-{suffix} --dump-dir {shlex.quote(folder)}")
        (path,) = Path(folder).glob(f"*.{suffix}")
        return path.read_bytes()


def _compile(kernel: CuteKernel, options: str) -> Any:
    import cutlass.cute as cute
    from cutlass import Int32

    module = import_module(kernel.module)
    arguments = (*module.signature(), Int32(0), cute.runtime.make_fake_stream(), kernel.config, _has_watchdog())
    if ptxas := getattr(module, "PTXAS_OPTIONS", None):
        options += f" --ptxas-options={shlex.quote(ptxas)}"
    return cute.compile(module.launch, *arguments, options=f"{compiler_options()} {options}")


def digest(kernel: CuteKernel) -> str:
    """Of all that the object file depends on: its configuration, the compilers and our source."""
    return hashlib.sha256(repr((kernel, builds(), _has_watchdog(), _source_digest())).encode()).hexdigest()[:32]


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()


def _has_watchdog() -> bool:
    return os.environ.get(WATCHDOG) == "1"
