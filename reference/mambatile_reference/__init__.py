"""What the kernels are held against: the float64 scan, the peers, and a CPU interpreter for cuTile."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mambatile_reference.interpreter.launching import interpret

__all__ = ["interpret"]


def __getattr__(name: str) -> Any:
    # Loaded on first use: it needs cuTile, which has no wheel for some platforms.
    if name != "interpret":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("mambatile_reference.interpreter.launching").interpret
