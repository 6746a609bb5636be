"""Prefill's built-in configuration. No bit of a request may depend on its batch."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from mambatile.runtime.arguments import next_power_of_2
from mambatile.runtime.launch import Gpu
from mambatile.ssd.fused.policy import walkers
from mambatile.ssd.fused.walk import WalkConfig
from mambatile.ssd.problem import Shape
from mambatile.ssd.tiles import cdiv

FULL_BATCH = 8192  # tokens, as engines schedule by default. One request of so many is to fill the GPU.
SHORTEST_SPAN = 512


@dataclass(frozen=True)
class Config:
    walk: WalkConfig
    span: int  # tokens of a segment; 0 leaves requests whole


@lru_cache(maxsize=4096)
def built_in(shape: Shape, requests: int, gpu: Gpu) -> Config:
    """The batch chooses only how many blocks share an SM, and how they load. That changes no arithmetic."""
    *others, walk = (each.config for each in walkers(shape, gpu))
    walks, span = shape.heads * cdiv(shape.headdim, walk.headdim_tile), 0
    if 2 * walks <= gpu.multiprocessors:  # cutting reads x and B twice, which only half an idle GPU repays
        span = max(SHORTEST_SPAN, next_power_of_2(FULL_BATCH * walks // gpu.multiprocessors))
    items = requests + ((shape.length - 1) // span if span else 0)
    is_alone = items * walks <= gpu.multiprocessors and shape.dtype == torch.bfloat16
    return Config(next((each for each in others if is_alone and each.swap == walk.swap), walk), span)
