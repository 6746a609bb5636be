"""Which backend serves a call."""

import os
import warnings
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar, copy_context

import torch

from mambatile.runtime import toolchain
from mambatile.runtime.launch import gpu_of, stand_in_for
from mambatile.runtime.scoped import setting

NAMES = ("auto", "cutile", "three-kernel", "fused", "torch")

_chosen: ContextVar[str | None] = ContextVar("backend", default=None)
_warned: set[str] = set()


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for by name cannot run on this device or with this toolchain."""


class FallbackWarning(UserWarning):
    """`auto` served a CUDA tensor with PyTorch instead of the cuTile kernels."""


def backend(name: str) -> AbstractContextManager[None]:
    """Use this backend on this thread, whatever MAMBATILE_BACKEND says. Every name but `auto` runs or raises."""
    return setting(_chosen, _known(name, "backend"))


def choose_backend(device: torch.device, unsupported: str | None) -> str:
    """Any name but `auto`. `unsupported` is the reason why the cuTile kernels cannot take these arguments, if any."""
    name = _asked_for()
    if name == "torch":
        return "torch"
    obstacle = _obstacle(device)
    reason = obstacle or unsupported
    if not reason:
        return "cutile" if name == "auto" else name
    if name != "auto":
        error = BackendUnavailableError if obstacle else NotImplementedError
        raise error(f'The backend "{name}" cannot serve this call: {reason} The backend "torch" can.')
    if device.type == "cuda" and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"mambatile is using its slow PyTorch backend: {reason}", FallbackWarning, stacklevel=3)
    return "torch"


def frozen_choices() -> Context:
    """Running a function in this gives it this thread's backend and stand-in as they are now, on any thread."""
    with backend(_asked_for()):
        return copy_context()


def _asked_for() -> str:
    return _chosen.get() or _known(os.environ.get("MAMBATILE_BACKEND") or "auto", "MAMBATILE_BACKEND")


def _obstacle(device: torch.device) -> str | None:
    if stand_in_for(device):
        return None
    if device.type != "cuda":
        return f"x is on {device}, and cuTile needs a CUDA GPU or mambatile_reference.interpret()."
    problem = gpu_obstacle(device)
    return str(problem) if problem else None


def gpu_obstacle(device: torch.device) -> toolchain.Problem | None:
    """Return why cuTile cannot run on this CUDA device, if anything keeps it from that."""
    arch, index = gpu_of(device).arch, torch.cuda.current_device() if device.index is None else device.index
    if (problem := toolchain.obstacle(arch)) or index == 0:
        return problem
    return toolchain.mixed_gpus_problem(arch, gpu_of(torch.device("cuda", 0)).arch, index)


def _known(name: str, what: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{what} is {name!r}; it must be one of {', '.join(NAMES)}.")
    return name
