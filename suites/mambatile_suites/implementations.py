"""What `--impl` can name, each behind mamba_ssm's signature."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

import mambatile
from mambatile.runtime import toolchain
from mambatile.runtime.launch import gpu_of
from mambatile.runtime.tuning.space import Space
from mambatile_reference.peers import MAMBA_SSM, PEERS, mamba, tilegym
from mambatile_suites import operators
from mambatile_suites.cases.supports import Supports, declared_by, supports
from mambatile_suites.status import CannotJudgeError

Function = Callable[..., Any]
OURS = "mambatile"
BACKENDS = {OURS: "cutile", f"{OURS}-three-kernel": "three-kernel", f"{OURS}-fused": "fused", f"{OURS}-torch": "torch"}
TORCH = f"{OURS}-torch"
TILEGYM_SUPPORTS = supports(
    options=["D", "initial_states"],
    without=["negative"],  # it has no dt_limit
    heads=range(4, 2**16, 4),
    headdim=[16, 32, 64, 128, 192, 256],
    dstate=range(16, 2**16, 16),
    chunk_size=[16, 32, 64, 128, 256],
    whole_chunks=True,
)
TILEGYM_GRADIENT_SUPPORTS = replace(
    TILEGYM_SUPPORTS,
    sizes={**TILEGYM_SUPPORTS.sizes, "headdim": [16, 32, 64, 128, 256], "dstate": [2**n for n in range(4, 16)]},
    deterministic=False,
)


class UnavailableError(CannotJudgeError):
    """A known implementation that cannot run here. The message has the way out."""


@dataclass(frozen=True)
class Implementation:
    name: str
    how: str  # what really runs
    ready: Callable[[], AbstractContextManager[Function]]  # yields the function, set up so that it never searches
    space: Space | None = None  # its candidates, on a GPU
    tf32: bool = True  # whether its float32 products may be tf32
    interpreted: bool = False  # cuTile source that only runs inside interpret()
    supports: Supports = Supports()


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def resolve(name: str, device: torch.device, operator: str = operators.SCAN) -> Implementation:
    if name in PEERS and (absence := PEERS[name].absence()):
        raise UnavailableError(absence)
    if operator not in operators.OF_THE_SCAN and ":" not in name:
        return _of_another_operator(name, device, operator)
    if name in BACKENDS:
        return _ours(name, device, operator)
    if name in PEERS:
        return _peer(name, device, operator)
    function = _import_function(name)
    declared = declared_by(function)
    return Implementation(name, "user's function", lambda: nullcontext(function), tf32=declared.tf32, supports=declared)


def resolve_for_timing(name: str, device: torch.device, operator: str = operators.SCAN) -> Implementation:
    """An interpreter's speed says nothing, so on a CPU `mambatile` is what users get there: the PyTorch backend."""
    if device.type == "cpu" and name == OURS:
        return replace(resolve(TORCH, device, operator), name=OURS)
    implementation = resolve(name, device, operator)
    if implementation.how.endswith("interpreted"):
        raise UnavailableError(f"{name} can only be timed on a GPU.")
    return implementation


def _ours(name: str, device: torch.device, operator: str) -> Implementation:
    ready = partial(_on_backend, BACKENDS[name])
    if name == TORCH:
        return Implementation(name, "PyTorch chunked", ready, tf32=False)
    _require_cutile(device)
    how = "cuTile" if name == OURS else f"cuTile {BACKENDS[name]}"
    if device.type == "cpu":
        return Implementation(name, f"{how}, interpreted", ready, interpreted=True)
    from mambatile.ssd.tuning.spaces import BACKWARD_SPACES, SPACES

    return Implementation(name, how, ready, (SPACES if operator == operators.SCAN else BACKWARD_SPACES)[BACKENDS[name]])


def _peer(name: str, device: torch.device, operator: str) -> Implementation:
    """Both add up their gradients with atomic operations, in any order."""
    on_gpu, is_forward = device.type == "cuda", operator == operators.SCAN
    space: Space
    if name == MAMBA_SSM.name:
        how = "Triton" if on_gpu else "Triton, interpreted"
        space = mamba.MambaSpace() if is_forward else mamba.MambaGradientSpace()
        return Implementation(name, how, mamba.untuned, space, supports=Supports(deterministic=is_forward))
    if not on_gpu:
        raise UnavailableError("tilegym needs a GPU.")
    _require_cutile(device)
    space = tilegym.TileGymSpace() if is_forward else tilegym.TileGymGradientSpace()
    declared = TILEGYM_SUPPORTS if is_forward else TILEGYM_GRADIENT_SUPPORTS
    return Implementation(name, "cuTile, NVIDIA's", _tilegym_untuned, space, supports=declared)


def _of_another_operator(name: str, device: torch.device, operator: str) -> Implementation:
    described, on_cpu = operators.load(operator), device.type == "cpu"
    if peer := described.peers.get(name):
        if name == MAMBA_SSM.name and on_cpu:
            return Implementation(name, "Triton, interpreted", partial(_on_tritons_interpreter, peer), tf32=False)
        how = "Triton" if name == MAMBA_SSM.name else name
        return Implementation(name, how, lambda: nullcontext(peer), tf32=False)
    if name not in (OURS, TORCH):
        raise UnavailableError(f"{name} has no {described.function}.")
    ready = partial(_on_backend, BACKENDS[name], described.function)
    if name == TORCH:
        return Implementation(name, "PyTorch", ready, tf32=False)
    _require_cutile(device)
    return Implementation(name, "cuTile" + ", interpreted" * on_cpu, ready, tf32=False, interpreted=on_cpu)


def _require_cutile(device: torch.device) -> None:
    problem = toolchain.obstacle(gpu_of(device).arch) if device.type == "cuda" else toolchain.cutile_problem()
    if problem:
        raise UnavailableError(str(problem))


@contextmanager
def _on_backend(name: str, function: str = "mamba_chunk_scan_combined") -> Iterator[Function]:
    with mambatile.backend(name):
        yield getattr(mambatile, function)


@contextmanager
def _on_tritons_interpreter(function: Function) -> Iterator[Function]:
    mamba.import_kernels()
    with mamba.interpreter_mended():  # around a backward pass too
        yield function


@contextmanager
def _tilegym_untuned() -> Iterator[Function]:
    with tilegym.untuned():
        yield tilegym.forward


def _import_function(name: str) -> Function:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise CannotJudgeError(f"--impl is {name!r}. Give {', '.join([*BACKENDS, *PEERS])}, or your module:function.")
    if str(Path.cwd()) not in sys.path:  # a console script, unlike `python -m`, does not look here
        sys.path.append(str(Path.cwd()))
    try:
        function: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise CannotJudgeError(f"--impl {name} cannot be loaded: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise CannotJudgeError(f"--impl {name} is {type(function).__name__}, not a function.")
    return function  # type: ignore[no-any-return]
