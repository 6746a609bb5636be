"""The candidates of the three kernels, and the choice of the configuration that a call runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from mambatile.runtime.backends import backend
from mambatile.runtime.launch import Gpu, gpu_of
from mambatile.runtime.tuning.choice import tuned_configuration
from mambatile.runtime.tuning.space import Configuration, Family
from mambatile.ssd import policy
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.ssd.chunk_cumsum import CumsumConfig
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.exam import ScanExam
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.problem import Problem, Shape
from mambatile.ssd.three_kernel import Config, Layout
from mambatile.ssd.tiles import fit

CHUNKS = (128, 64)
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
        return [_family(chunk, shape) for chunk in CHUNKS]

    def policy(self, shape: Shape, gpu: Gpu) -> Configuration:
        return asdict(policy.built_in(shape, gpu))

    def sources(self) -> list[Path]:
        return [Path(__file__).with_name(f"{name}.py") for name in SOURCES]

    @contextmanager
    def configured(self, configuration: Configuration) -> Iterator[Callable[..., Any]]:
        with backend("three-kernel"), fixed(Config.from_dict(configuration)):
            yield mamba_chunk_scan_combined


def _family(chunk: int, shape: Shape) -> Family:
    wide = fit(128, shape.dstate)
    state_tiles = [(64, min(n, wide), False) for n in (64, 32, 16, 128)] + [(p, 64, True) for p in (64, 32, 16)]
    # A block of eight warps, or two of four, fills a multiprocessor's registers at chunk 128.
    blocks = [(8, 1), (4, 2)] if chunk == 128 else [(4, 2)]
    loops = [(True, 3), (True, 0), (False, 3)]  # (persistent, latency)
    candidates: dict[str, list[Any]] = {
        "layout": [Layout(chunk)],
        "chunk_cumsum": [CumsumConfig(heads) for heads in (8, 4, 16)],
        "fwd_pass_state": [
            StateConfig(p, n, swap, latency, occupancy)
            for (p, n, swap), (latency, occupancy) in product(state_tiles, [(3, 2), (0, 2), (5, 1)])
        ],
        "compute_out": [
            OutConfig(64, min(n, wide), swap, latency, persistent, occupancy, warps)
            for n, swap, (persistent, latency), (warps, occupancy) in product((64, 128), (False, True), loops, blocks)
        ],
    }
    return {kernel: [asdict(each) for each in dict.fromkeys(configs)] for kernel, configs in candidates.items()}


THREE_KERNEL = ThreeKernelSpace()
