"""Mamba-2 operators written in cuTile, behind mamba_ssm's signatures."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mambatile.conv1d.api import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen
    from mambatile.integrations.mamba_ssm import patch_mamba_ssm
    from mambatile.integrations.transformers import patch_transformers
    from mambatile.mixer.api import mamba_split_conv1d_scan_combined
    from mambatile.norm.api import rmsnorm_fn
    from mambatile.prefill.api import mamba_chunk_scan_varlen
    from mambatile.runtime.backends import backend
    from mambatile.ssd.api import mamba_chunk_scan_combined
    from mambatile.step.api import selective_state_update

__version__ = "0.1.0"
__all__ = [
    "backend",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "mamba_chunk_scan_combined",
    "mamba_chunk_scan_varlen",
    "mamba_split_conv1d_scan_combined",
    "patch_mamba_ssm",
    "patch_transformers",
    "rmsnorm_fn",
    "selective_state_update",
]

_HOMES = {
    "backend": "mambatile.runtime.backends",
    "causal_conv1d_fn": "mambatile.conv1d.api",
    "causal_conv1d_update": "mambatile.conv1d.api",
    "causal_conv1d_varlen": "mambatile.conv1d.api",
    "mamba_chunk_scan_combined": "mambatile.ssd.api",
    "mamba_chunk_scan_varlen": "mambatile.prefill.api",
    "mamba_split_conv1d_scan_combined": "mambatile.mixer.api",
    "patch_mamba_ssm": "mambatile.integrations.mamba_ssm",
    "patch_transformers": "mambatile.integrations.transformers",
    "rmsnorm_fn": "mambatile.norm.api",
    "selective_state_update": "mambatile.step.api",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the toolchain can be diagnosed where torch itself fails to import.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
