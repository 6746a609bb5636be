"""The candidates of the backward pass, and the choice of the configuration that it runs."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from itertools import product
from pkgutil import resolve_name
from typing import Any, cast

import torch

from mambatile.runtime.launch import Gpu
from mambatile.runtime.scoped import setting
from mambatile.runtime.tuning.choice import tuned_configuration
from mambatile.runtime.tuning.space import Configuration, Family, Space
from mambatile.ssd.backward.group_gradients import GroupConfig
from mambatile.ssd.backward.pair_gradients import PairConfig
from mambatile.ssd.backward.policy import Config, built_in
from mambatile.ssd.backward.runs import Runs
from mambatile.ssd.problem import Shape
from mambatile.ssd.space import CHUNKS, BackendCandidates, as_family, three_kernel_family
from mambatile.ssd.tiles import fit

_fixed: ContextVar[Config | None] = ContextVar("backward_config", default=None)


def fixed(config: Config) -> AbstractContextManager[None]:
    """A forward pass that runs on this thread meanwhile gets this backward pass, whatever the policy says."""
    return setting(_fixed, config)


def is_fixed() -> bool:
    return _fixed.get() is not None


def config_for(shape: Shape, gpu: Gpu, device: torch.device) -> Config:
    if config := _fixed.get():
        return config
    tuned = tuned_configuration(CANDIDATES, shape, gpu, device) if device.type == "cuda" else None
    return Config.from_dict(tuned) if tuned else built_in(shape, gpu)


@dataclass(frozen=True)
class BackwardCandidates(BackendCandidates):
    """The backends share one backward pass, and so its records. The forward pass before it follows its policy."""

    @property
    def name(self) -> str:
        return "mambatile"

    def kind(self, shape: Shape) -> str:
        return shape.gradient_kind

    def families(self, shape: Shape, gpu: Gpu) -> list[Family]:
        return [_family(chunk, shape) for chunk in CHUNKS]

    def policy(self, shape: Shape, gpu: Gpu) -> Configuration:
        return asdict(built_in(shape, gpu))

    def searchable(self) -> Space:
        return cast("Space", resolve_name("mambatile.ssd.tuning.spaces:BACKWARD_SPACES")[self.backend])


def _family(chunk: int, shape: Shape) -> Family:
    blocks = [(8, 1), (4, 2)] if chunk == 128 else [(4, 2), (4, 1)]  # (warps, occupancy)
    own: dict[str, list[Any]] = {
        "runs": [Runs(splits) for splits in (1, 2, 3, 4, 8, 16) if splits <= shape.heads // shape.groups],
        "pair_gradients": [PairConfig(latency=each, occupancy=n) for each, n in product((3, 0, 5), (2, 1, 3))],
        "group_gradients": [
            GroupConfig(fit(p, shape.headdim), fit(n, shape.dstate), latency, occupancy, warps)
            for p, n, latency, (warps, occupancy) in product((128, 64, 32), (64, 32), (3, 0, 5), blocks)
        ],
    }
    shared = three_kernel_family(chunk, shape)
    outputs = shared["compute_out"]
    return shared | {"compute_out": outputs if shape.gated else outputs[:1], "dx": outputs} | as_family(own)


CANDIDATES = BackwardCandidates("cutile")
