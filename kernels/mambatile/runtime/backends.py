"""Backends, and the choice of the one that serves a call."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from mambatile.runtime import toolchain
from mambatile.runtime.cute import toolchain as cute_toolchain
from mambatile.runtime.launch import gpu_of, stand_in_for
from mambatile.runtime.scoped import setting

NAMES = ("auto", "cute", "cutile", "three-kernel", "fused", "torch")
TORCH = "torch"
P = TypeVar("P")  # an operator's problem: one call's checked arguments

_chosen: ContextVar[str | None] = ContextVar("backend", default=None)
_warned: set[str] = set()


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for by name cannot run on this device or with this toolchain."""


class FallbackWarning(UserWarning):
    """`auto` served a CUDA tensor with a slower backend, because the faster one cannot run."""


class Prepared(NamedTuple):
    """A call that is checked and planned, for any arguments of one signature. It keeps no tensor."""

    run: Callable[..., Any]  # from those arguments to the result of `Backend.forward`
    is_chosen: Callable[[], bool]  # whether the settings that no signature holds still choose this backend


@dataclass(frozen=True)
class Backend(Generic[P]):
    """One way to compute an operator. `unavailable` and `unsupported` each return a reason to decline, or None."""

    name: str
    forward: Callable[[P], Any]
    # From the results' gradients and the positions of some arguments to those arguments' gradients.
    # Without it, autograd goes through `forward`.
    backward: Callable[[P, Sequence[Any], Sequence[int]], list[Tensor]] | None = None
    unavailable: Callable[[torch.device], str | None] = lambda device: None
    unsupported: Callable[[P], str | None] | None = None
    yields: Callable[[P], bool] | None = None  # whether `auto` passes it over for a later one, without a word
    prepare: Callable[[P], Prepared] | None = None


def backend(name: str) -> AbstractContextManager[None]:
    """Use this backend on this thread, whatever MAMBATILE_BACKEND says. Every name but `auto` runs or raises."""
    return setting(_chosen, _known(name, "backend"))


def choose(backends: Mapping[str, Backend[P]], problem: P, device: torch.device, only_torch: str | None) -> Backend[P]:
    """Return the backend that was asked for, or for `auto` the first that accepts the call.

    An operator that lacks a named set of kernels runs its `cutile` backend. `only_torch` is the reason, if any, why no
    kernel can take this call.
    """
    name, declined = asked_for(), None
    for each in backends.values() if name == "auto" else (backends.get(name) or backends["cutile"],):
        if name == "auto" and each.yields and each.yields(problem):
            continue
        obstacle = each.unavailable(device)
        reason = (
            obstacle or (each.unsupported and each.unsupported(problem)) or (only_torch if each.name != TORCH else None)
        )
        if not reason:
            break
        if name != "auto":
            error = BackendUnavailableError if obstacle else NotImplementedError
            raise error(f'The backend "{name}" cannot serve this call: {reason} The backend "torch" can.')
        declined = reason
    if declined and device.type == "cuda" and declined not in _warned:
        _warned.add(declined)
        used = "its slow PyTorch backend" if each.name == TORCH else "cuTile, and not its faster Hopper kernel"
        warnings.warn(f"mambatile is using {used}: {declined}", FallbackWarning, stacklevel=4)
    return each


def frozen_choices() -> Context:
    """Running a function in this gives it this thread's backend and stand-in as they are now, on any thread."""
    with backend(asked_for()):
        return copy_context()


def asked_for() -> str:
    return _chosen.get() or _known(os.environ.get("MAMBATILE_BACKEND") or "auto", "MAMBATILE_BACKEND")


def cutile_obstacle(device: torch.device) -> str | None:
    """Return why cuTile kernels cannot run on this device: their backends' `unavailable`."""
    if stand_in_for(device):
        return None
    if device.type != "cuda":
        return f"x is on {device}, and cuTile needs a CUDA GPU or mambatile_reference.interpret()."
    problem = gpu_obstacle(device)
    return str(problem) if problem else None


def cute_obstacle(device: torch.device) -> str | None:
    """Return why the Hopper kernel cannot run on this device. Its backend launches cuTile kernels too."""
    if (kind := device.type) != "cuda" and (kind == "cpu" or not stand_in_for(device)):
        return f"x is on {device}, and CuTe DSL needs a Hopper GPU. It has no interpreter."
    if (arch := gpu_of(device).arch) != cute_toolchain.ARCH:
        return f"its kernel is for Hopper (sm_{cute_toolchain.ARCH}), and this GPU is sm_{arch}."
    problem = (
        (gpu_obstacle(device) or cute_toolchain.obstacle()) if kind == "cuda" else cute_toolchain.install_problem()
    )
    return str(problem) if problem else None


def on_cute(
    load: Callable[[], Any],
    backward: Callable[..., list[Tensor]] | None = None,
    prepare: Callable[[Any], Prepared] | None = None,
) -> Backend[Any]:
    """Return the backend `cute`. `load` imports its module, which has `forward`, `unsupported` and `yields`."""

    def yields(problem: Any) -> bool:
        device = problem.x.device
        if device.type == "cpu" or cutile_obstacle(device) or gpu_of(device).arch != cute_toolchain.ARCH:
            return True
        return bool(load().yields(problem))

    def unsupported(problem: Any) -> str | None:
        return cast("str | None", load().unsupported(problem))

    def forward(problem: Any) -> Any:
        return load().forward(problem)

    return Backend("cute", forward, backward, cute_obstacle, unsupported, yields, prepare)


def gpu_obstacle(device: torch.device) -> toolchain.SetupFault | None:
    """Return why cuTile cannot run on this CUDA device, if anything keeps it from that."""
    arch, index = gpu_of(device).arch, device.index
    index = torch.cuda.current_device() if index is None else index
    if (problem := toolchain.obstacle(arch)) or index == 0:
        return problem
    return toolchain.mixed_gpus_problem(arch, gpu_of(torch.device("cuda", 0)).arch, index)


def _known(name: str, what: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{what} is {name!r}; it must be one of {', '.join(NAMES)}.")
    return name
