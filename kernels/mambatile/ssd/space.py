"""The candidates of the cuTile backends, and the choice of the configuration that a call runs."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

import torch

from mambatile.runtime import activations, streaming, toolchain
from mambatile.runtime.launch import Gpu
from mambatile.runtime.scoped import setting
from mambatile.runtime.tuning.choice import tuned_configuration
from mambatile.runtime.tuning.space import Configuration, Family, Space
from mambatile.ssd import policy, three_kernel
from mambatile.ssd.chunk_cumsum import CumsumConfig
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.fused import backend as fused
from mambatile.ssd.fused.policy import ways_to_cut
from mambatile.ssd.fused.segment_states import GainConfig
from mambatile.ssd.fused.walk import WalkConfig
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.policy import AnyConfig
from mambatile.ssd.problem import Shape
from mambatile.ssd.three_kernel import Layout
from mambatile.ssd.tiles import cdiv, fit

CHUNKS = (128, 64)

_fixed: ContextVar[AnyConfig | None] = ContextVar("scan_config", default=None)


def fixed(config: AnyConfig) -> AbstractContextManager[None]:
    """On this thread, `cutile` and the configuration's own backend run it, whatever the policy and the records say."""
    return setting(_fixed, config)


def is_fixed() -> bool:
    return _fixed.get() is not None


def config_for(name: str, shape: Shape, gpu: Gpu, device: torch.device) -> AnyConfig:
    config = _fixed.get()
    if config and name in ("cutile", "fused" if isinstance(config, fused.Config) else "three-kernel"):
        return config
    tuned = tuned_configuration(CANDIDATES[name], shape, gpu, device) if device.type == "cuda" else None
    return config_from(tuned) if tuned else policy.built_in(name, shape, gpu)


def config_from(configuration: Configuration) -> AnyConfig:
    return (fused.Config if "walk" in configuration else three_kernel.Config).from_dict(configuration)


@dataclass(frozen=True)
class BackendCandidates:
    """One backend's candidates. `cutile` has those of both the others."""

    backend: str

    @property
    def name(self) -> str:
        return "mambatile" if self.backend == "cutile" else f"mambatile-{self.backend}"

    def kind(self, shape: Shape) -> str:
        return shape.kind

    def compilers(self) -> dict[str, str]:
        return toolchain.cutile_builds()

    def families(self, shape: Shape, gpu: Gpu) -> list[Family]:
        three = [three_kernel_family(chunk, shape) for chunk in CHUNKS if self.backend != "fused"]
        return three + [_fused_family(occupancy, shape, gpu) for occupancy in (1, 2) if self.backend != "three-kernel"]

    def policy(self, shape: Shape, gpu: Gpu) -> Configuration:
        return asdict(policy.built_in(self.backend, shape, gpu))

    def sources(self) -> list[Path]:
        return [*sorted(Path(__file__).parent.rglob("*.py")), Path(activations.__file__), Path(streaming.__file__)]

    def searchable(self) -> Space:
        return cast("Space", resolve_name("mambatile.ssd.tuning.spaces:SPACES")[self.backend])


def three_kernel_family(chunk: int, shape: Shape) -> Family:
    wide = fit(128, shape.dstate)
    state_tiles = [(64, min(n, wide), False) for n in (64, 32, 16, 128)] + [(p, 64, True) for p in (64, 32, 16)]
    # A block of eight warps, or two of four, fills an SM's registers at chunk 128.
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
    return as_family(candidates)


def _fused_family(occupancy: int, shape: Shape, gpu: Gpu) -> Family:
    """Two blocks share an SM's registers only up to 128 columns, and tf32 operands take twice the room."""
    widest = fit((128 if shape.dtype == torch.float32 else 256) // occupancy, shape.dstate)
    walks = shape.batch * shape.heads * cdiv(shape.headdim, 64)
    cuts = list(ways_to_cut(walks, occupancy * gpu.multiprocessors))
    # Each kernel's candidates are timed beside the others' first ones, so the first cuts should fill the GPU.
    cuts.sort(key=lambda each: abs(each.segments * walks - occupancy * gpu.multiprocessors))
    candidates: dict[str, list[Any]] = {
        "cuts": cuts,
        "segment_gains": [GainConfig(fit(n, shape.dstate), latency) for n, latency in product((128, 64), (4, 2))],
        "walk": [
            WalkConfig(64, widest, swap, latency, occupancy, bulk_states=bulk)
            for swap, latency, bulk in product((False, True), (2, 3, 4), (True, False))
        ],
    }
    return as_family(candidates)


def as_family(candidates: dict[str, list[Any]]) -> Family:
    return {kernel: [asdict(each) for each in dict.fromkeys(configs)] for kernel, configs in candidates.items()}


CANDIDATES = {name: BackendCandidates(name) for name in ("cutile", "three-kernel", "fused")}
