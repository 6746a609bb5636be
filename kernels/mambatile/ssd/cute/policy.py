"""Which calls the Hopper kernel takes, and the configuration and plan that a model of its time puts first.

The model's times are microseconds, measured on an H100 in bfloat16.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch

from mambatile.runtime.launch import Gpu
from mambatile.ssd.cute import schedule
from mambatile.ssd.cute.config import DSTATE_TILES, Config, L, P
from mambatile.ssd.cute.schedule import MOST_SEGMENTS, Plan
from mambatile.ssd.problem import Shape

LONGEST = 2**28  # tokens of a row, so that the schedule's sums fit in 32 bits


class Pace(NamedTuple):
    """A block's time for one chunk."""

    walking: float
    catching_up: float


class Estimate(NamedTuple):
    time: float
    config: Config
    plan: Plan


# By the state's columns and the block's tiles.
PACES = {
    (64, 1): Pace(0.55, 0.25),
    (64, 2): Pace(0.9, 0.35),
    (128, 1): Pace(0.75, 0.33),
    (128, 2): Pace(1.3, 0.5),
    (256, 1): Pace(1.4, 0.6),
}
START, ITEM, RELAY = 6.0, 1.5, 3.0


def unsupported(shape: Shape) -> str | None:
    if shape.dtype == torch.float32:
        return "its kernel takes bfloat16 and float16, and this call runs in float32."
    if shape.headdim % 8 or shape.headdim > 2 * P:
        return f"headdim is {shape.headdim}, and its kernel takes multiples of 8 up to {2 * P}."
    if shape.dstate % 8 or shape.dstate > DSTATE_TILES[-1]:
        return f"dstate is {shape.dstate}, and its kernel takes multiples of 8 up to {DSTATE_TILES[-1]}."
    if shape.length > LONGEST:
        return f"the length is {shape.length}, and its kernel takes up to {LONGEST} tokens."
    return None


def configs(shape: Shape) -> list[Config]:
    """Return all that may run at any batch and length. They give the same bits."""
    columns, dtype = (
        next(size for size in DSTATE_TILES if size >= shape.dstate),
        str(shape.dtype).removeprefix("torch."),
    )
    can_pair = (columns, 2) in PACES and count_tiles(shape) // shape.groups % 2 == 0 and dtype == "bfloat16"
    return [Config(dtype, columns, tiles, shape.gated) for tiles in (1, 2)[: 1 + can_pair]]


def count_tiles(shape: Shape) -> int:
    return shape.heads * -(-shape.headdim // P)


@lru_cache(maxsize=4096)
def chosen(shape: Shape, is_packed: bool, gpu: Gpu) -> Estimate:
    options = (each for config in configs(shape) for each in estimates(shape, config, is_packed, gpu))
    return min(options, key=lambda each: each.time)


def estimates(shape: Shape, config: Config, is_packed: bool, gpu: Gpu) -> Iterator[Estimate]:
    teams, sms, pace = count_tiles(shape) // config.tiles, gpu.multiprocessors, PACES[config.dstate_tile, config.tiles]
    _, jobs, chunks = sizes = teams, shape.batch * teams, -(-shape.length // L)
    plan = schedule.in_waves(*sizes, sms)
    yield Estimate(START + (plan.waves + 1) * (ITEM + chunks * pace.walking), config, plan)
    if jobs > sms:
        plan = schedule.in_a_relay(*sizes, sms)
        walked = plan.waves * chunks + plan.share
        yield Estimate(START + RELAY + (plan.waves + 2) * ITEM + walked * pace.walking, config, plan)
    # In a packed row a block catches up only within its first sequence.
    saving = 0.95 if is_packed else 1 - pace.catching_up / pace.walking
    for segments in range(2, min(MOST_SEGMENTS, sms // jobs, chunks) + 1):
        plan = schedule.in_segments(*sizes, segments, saving)
        yield Estimate(START + 2 * ITEM + plan.second * pace.walking, config, plan)
