"""mamba_ssm's Triton kernels, and every use of its private parts."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar
from unittest import mock

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning.space import Configuration, Family, Parameters
from mambatile.ssd.problem import Shape
from mambatile.ssd.tuning.gradient_task import GradientTask
from mambatile.ssd.tuning.task import ScanTask
from mambatile_reference.peers import triton_interpreter
from mambatile_reference.peers.loading import bare_packages

# Each pass's autotuned kernels, and the modules that hold them.
FORWARD = {
    "_chunk_cumsum_fwd_kernel": "ssd_chunk_state",
    "_chunk_state_fwd_kernel": "ssd_chunk_state",
    "_state_passing_fwd_kernel": "ssd_state_passing",
    "_bmm_chunk_fwd_kernel": "ssd_bmm",
    "_chunk_scan_fwd_kernel": "ssd_chunk_scan",
}
GATE = "_chunk_scan_bwd_dz_kernel"
BACKWARD = {
    GATE: "ssd_chunk_scan",
    "_chunk_scan_bwd_dstates_kernel": "ssd_chunk_scan",
    "_state_passing_bwd_kernel": "ssd_state_passing",
    "_chunk_scan_chunk_state_bwd_dx_kernel": "ssd_combined",
    "_chunk_state_bwd_db_kernel": "ssd_chunk_state",
    "_chunk_scan_bwd_dc_kernel": "ssd_chunk_scan",
    "_chunk_scan_bwd_dcb_kernel": "ssd_chunk_scan",
    "_bmm_chunk_bwd_kernel": "ssd_bmm",
    "_chunk_scan_bwd_ddAcs_stable_kernel": "ssd_chunk_scan",
    "_chunk_cumsum_bwd_kernel": "ssd_chunk_state",
}
KERNELS = FORWARD | BACKWARD


def forward(*args: Any, **kwargs: Any) -> Any:
    """`mamba_chunk_scan_combined` itself. Without a GPU, call it inside `untuned` or `configured`."""
    return _module("ssd_combined").mamba_chunk_scan_combined(*args, **kwargs)


@dataclass(frozen=True)
class MambaSpace(ScanTask):
    """The candidates of its own autotuner. Our tuner compiles them in parallel, and its winners can be replayed."""

    name = "mamba_ssm"
    kernels: ClassVar = FORWARD

    def kind(self, shape: Shape) -> str:
        return f"{super().kind(shape)}-c{shape.chunk_size}"

    def families(self, shape: Shape, gpu: Gpu) -> list[Family]:
        return [{name: _candidates()[name] for name in self.kernels if shape.gated or name != GATE}]

    def policy(self, shape: Shape, gpu: Gpu) -> None:
        return None

    def sources(self) -> list[Path]:
        return [Path(inspect.getfile(_module(name))) for name in dict.fromkeys(self.kernels.values())]

    def compilers(self) -> dict[str, str]:
        return {"triton": metadata.version("triton")}

    def configured(self, configuration: Configuration) -> AbstractContextManager[Callable[..., Any]]:
        return configured(configuration)


@dataclass(frozen=True)
class MambaGradientSpace(MambaSpace, GradientTask):
    kernels: ClassVar = KERNELS


@contextmanager
def configured(configuration: Configuration) -> Iterator[Callable[..., Any]]:
    """An autotuner with one candidate neither searches nor looks one up. The backward pass must run inside too."""
    _candidates()  # read them before they are replaced
    import triton

    with ExitStack() as stack:
        for name, parameters in configuration.items():
            tuner, tiles = _autotuners()[name], dict(parameters)
            zeroing = tuner.configs[0].pre_hook  # of what the kernel adds to; the same in each candidate
            only = triton.Config(tiles, tiles.pop("num_warps"), tiles.pop("num_stages"), pre_hook=zeroing)
            stack.enter_context(mock.patch.object(tuner, "configs", [only]))
        stack.enter_context(triton_interpreter.mended())
        yield forward


def ranked_configurations() -> list[Configuration]:
    """From the smallest tiles to the largest. Between them they have every candidate."""
    ranks = range(max(map(len, _candidates().values())))
    return [{name: each[min(rank, len(each) - 1)] for name, each in _candidates().items()} for rank in ranks]


@contextmanager
def untuned() -> Iterator[Callable[..., Any]]:
    """For checking numbers, where a search for each shape would take minutes: its smallest tiles, which fit if any do.

    Under Triton's interpreter its own autotuner chooses, without timing anything.
    """
    varlen = _module("ssd_chunk_state")._chunk_state_varlen_kernel
    with ExitStack() as stack:
        if triton_interpreter.is_needed():
            stack.enter_context(triton_interpreter.mended())
        else:
            stack.enter_context(configured(ranked_configurations()[0]))
            stack.enter_context(mock.patch.object(varlen, "configs", varlen.configs[-1:]))
        yield forward


def last_configuration(kernels: Iterable[str]) -> Configuration:
    """What these autotuners chose for the latest call."""
    return {name: _parameters(_autotuners()[name].best_config) for name in kernels}


@cache
def _candidates() -> Family:
    def size(parameters: Parameters) -> int:
        return math.prod(value for name, value in parameters.items() if name != "num_warps")

    return {name: sorted(map(_parameters, tuner.configs), key=size) for name, tuner in _autotuners().items()}


def _parameters(config: Any) -> Parameters:
    return {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}


def _autotuners() -> dict[str, Any]:
    return {name: getattr(_module(module), name) for name, module in KERNELS.items()}


@cache
def _module(name: str) -> ModuleType:
    import_kernels()
    return sys.modules[f"mamba_ssm.ops.triton.{name}"]


@cache
def import_kernels() -> None:
    triton_interpreter.choose()
    if triton_interpreter.is_needed() and not triton_interpreter.is_chosen():
        raise RuntimeError("Triton is already imported for a GPU, and there is none. Set TRITON_INTERPRET=1.")
    # The package's own __init__ imports a CUDA extension that the Triton kernels do not need.
    # Its deterministic mode would cut each autotuner down to one slow candidate.
    with bare_packages("mamba_ssm"), mock.patch("mamba_ssm.utils.determinism._deterministic_override", False):
        importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
