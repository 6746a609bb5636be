"""The candidates of the three kernels, and the choice of the configuration that a call runs."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mambatile.runtime.backends import backend
from mambatile.runtime.launch import Gpu, gpu_of
from mambatile.runtime.tuning.choice import tuned_configuration
from mambatile.runtime.tuning.space import Configuration, Family
from mambatile.ssd import policy
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.ssd.exam import ScanExam
from mambatile.ssd.problem import Problem, Shape
from mambatile.ssd.three_kernel import Config

SOURCES = ("tiles", "workspace", "chunk_cumsum", "fwd_pass_state", "compute_out", "three_kernel", "policy")

_fixed: ContextVar[Config | None] = ContextVar("three_kernel_config", default=None)


@contextmanager
def fixed(config: Config) -> Iterator[None]:
    """On this thread, run the three kernels in this configuration, whatever the policy and the records say."""
    token = _fixed.set(config)
    try:
        yield
    finally:
        _fixed.reset(token)


def config_for(problem: Problem) -> Config:
    if config := _fixed.get():
        return config
    shape, device = problem.shape, problem.x.device
    gpu = gpu_of(device)
    tuned = tuned_configuration(THREE_KERNEL, shape, gpu, device) if device.type == "cuda" else None
    return Config.from_dict(tuned) if tuned else policy.built_in(shape, gpu)


@dataclass(frozen=True)
class ThreeKernelSpace(ScanExam):
    name = "mambatile"

    def families(self, shape: Shape, gpu: Gpu) -> list[Family]:
        base = asdict(Config())
        family = {k: [v] for k, v in base.items()}
        family["compute_out"] = [base["compute_out"] | {"warps": w, "swap": s} for w, s in itertools.product((4, 8), (False, True))]
        return [family]

    def policy(self, shape: Shape, gpu: Gpu) -> Configuration:
        return asdict(policy.built_in(shape, gpu))

    def sources(self) -> list[Path]:
        return [Path(__file__).with_name(f"{name}.py") for name in SOURCES]

    @contextmanager
    def configured(self, configuration: Configuration) -> Iterator[Callable[..., Any]]:
        with backend("three-kernel"), fixed(Config.from_dict(configuration)):
            yield mamba_chunk_scan_combined


THREE_KERNEL = ThreeKernelSpace()
