"""Prefill's built-in configuration. It reads a model's sizes and never a batch's, on which no bit may depend."""

from dataclasses import dataclass
from functools import cache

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


@cache
def built_in(heads: int, headdim: int, dstate: int, dtype: torch.dtype, gated: bool, gpu: Gpu) -> Config:
    walk = walkers(Shape(1, FULL_BATCH, heads, 1, headdim, dstate, dtype, gated, 1), gpu)[-1].config
    walks = heads * cdiv(headdim, walk.headdim_tile)
    if 2 * walks > gpu.multiprocessors:  # cutting reads x and B twice, which only half an idle GPU repays
        return Config(walk, 0)
    return Config(walk, max(SHORTEST_SPAN, next_power_of_2(FULL_BATCH * walks // gpu.multiprocessors)))
