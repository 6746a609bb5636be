"""Every use of cuTile's private parts. cuTile is imported on first use."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast


def kernel_function(kernel: Any) -> Callable[..., None]:
    """The Python function that `@ct.kernel` wrapped."""
    return cast("Callable[..., None]", kernel._pyfunc)


def constant_parameters(kernel: Any) -> list[bool]:
    """For each of the kernel's parameters, whether it is a `ct.Constant`."""
    return [node.constant for node in kernel._annotated_function.parameter_annotations]


def wide_parameters(kernel: Any) -> list[bool]:
    """For each of the kernel's parameters, whether it is `ct.IndexedWithInt64`."""
    nodes = kernel._annotated_function.parameter_annotations
    return [bool(node.array and node.array.index_dtype.bitwidth == 64) for node in nodes]


def handle_operations(handler: Callable[[str, tuple[Any, ...], dict[str, Any]], Any]) -> AbstractContextManager[object]:
    """On this thread, send plain Python calls of `ct.load`, `ct.mma` and the rest to `handler(name, args, kwargs)`."""
    from cuda.tile._dispatch_mode import DispatchMode

    class Handled(DispatchMode):  # type: ignore[misc]
        def call_tile_function_from_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return handler(func.__name__, args, kwargs)

    return cast("AbstractContextManager[object]", Handled().as_current())


def compiler_path() -> Path:
    """The tileiras that cuTile runs. Raises FileNotFoundError if it finds none."""
    from cuda.tile import _compile

    return Path(_compile._find_compiler_bin().path)


def use_compiler(path: Path) -> None:
    """Replace cuTile's search for tileiras, which has no setting of its own."""
    from cuda.tile import _compile

    # Without CUDA_HOME, tileiras takes ptxas and libnvvm from its own toolkit.
    binary = _compile._CompilerBinary(
        str(path), os.environ.get("PATH", ""), os.environ.get("LD_LIBRARY_PATH", ""), pass_cuda_home_var=False
    )
    _compile._find_compiler_bin = lambda: binary
    # Both may describe another compiler, and the first keys the disk cache.
    _compile._get_compiler_version_string.cache_clear()
    _compile._get_max_supported_bytecode_version.cache_clear()
