"""Every use of cuTile's private parts. cuTile is imported on first use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast


def kernel_function(kernel: Any) -> Callable[..., None]:
    """The Python function that `@ct.kernel` wrapped."""
    return cast("Callable[..., None]", kernel._pyfunc)


def constant_parameters(kernel: Any) -> list[bool]:
    """For each of the kernel's parameters, whether it is a `ct.Constant`."""
    return [node.constant for node in kernel._annotated_function.parameter_annotations]


def handle_operations(handler: Callable[[str, tuple[Any, ...], dict[str, Any]], Any]) -> AbstractContextManager[object]:
    """On this thread, send plain Python calls of `ct.load`, `ct.mma` and the rest to `handler(name, args, kwargs)`."""
    from cuda.tile._dispatch_mode import DispatchMode

    class Handled(DispatchMode):  # type: ignore[misc]
        def call_tile_function_from_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return handler(func.__name__, args, kwargs)

    return cast("AbstractContextManager[object]", Handled().as_current())
