"""Which calls the Hopper kernel takes, and the configuration and plan that a model of its time puts first.

The model's times are microseconds, measured on an H100 in bfloat16.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from mambatile.runtime.launch import Gpu
from mambatile.ssd.cute import schedule
from mambatile.ssd.cute.config import DSTATE_TILES, Config, L, P
from mambatile.ssd.cute.schedule import MOST_SEGMENTS, Plan
from mambatile.ssd.problem import Shape

LONGEST = 2**28  # tokens of a row, so that the schedule's sums fit in 32 bits


class Pace(NamedTuple):
    """A block's times. All but the last two are for one chunk."""

    walking: float
    crowded: float  # with a block on every SM, where the L2 cache or memory limits it
    cut: float  # in the first of four segments, beside blocks that catch up
    catching_up: float
    item: float  # to start a job and to end it
    ahead: int  # chunks by which it pays to prefetch into the L2 cache


class Estimate(NamedTuple):
    time: float
    config: Config
    plan: Plan


PACES = {  # by dtype, the state's columns and the block's tiles
    ("bfloat16", 64, 1): Pace(0.71, 0.73, 0.71, 0.31, 2.5, 0),
    ("bfloat16", 128, 1): Pace(0.89, 0.89, 0.92, 0.43, 4.6, 0),
    ("bfloat16", 128, 2): Pace(1.37, 1.81, 1.7, 0.88, 7.7, 0),
    ("bfloat16", 256, 1): Pace(1.41, 1.47, 1.53, 0.61, 8.2, 6),
    ("float16", 64, 1): Pace(1.02, 1.05, 1.07, 0.43, 1.6, 0),
    ("float16", 128, 1): Pace(1.36, 1.37, 1.36, 0.54, 3.5, 0),
    ("float16", 256, 1): Pace(2.04, 2.22, 2.26, 0.77, 4.8, 6),
}
GATE = 0.3  # for each tile's chunk
START, RELAY, CHAIN = 5.0, 3.0, 6.0
LINK, LINK_PART = 0.3, 0.15  # to add one link, and for each 64 columns of a tile in it


@cache
def pace_of(config: Config) -> Pace:
    pace, gate = PACES[config.dtype, config.dstate_tile, config.tiles], GATE * config.tiles * config.gated
    return pace._replace(walking=pace.walking + gate, crowded=pace.crowded + gate * 2 / 3, cut=pace.cut + gate)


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
    """Return all that may run at any batch and length. They do the same arithmetic."""
    columns, dtype = (
        next(size for size in DSTATE_TILES if size >= shape.dstate),
        str(shape.dtype).removeprefix("torch."),
    )
    can_pair = (dtype, columns, 2) in PACES and count_tiles(shape) // shape.groups % 2 == 0
    return [Config(dtype, columns, tiles, shape.gated) for tiles in (1, 2)[: 1 + can_pair]]


def count_tiles(shape: Shape) -> int:
    return shape.heads * -(-shape.headdim // P)


@lru_cache(maxsize=4096)
def chosen(shape: Shape, is_packed: bool, gpu: Gpu) -> Estimate:
    options = (each for config in configs(shape) for each in estimates(shape, config, is_packed, gpu))
    return min(options, key=lambda each: each.time)


def estimates(shape: Shape, config: Config, is_packed: bool, gpu: Gpu) -> Iterator[Estimate]:
    teams, sms, pace = count_tiles(shape) // config.tiles, gpu.multiprocessors, pace_of(config)
    _, jobs, chunks = sizes = teams, shape.batch * teams, -(-shape.length // L)

    def wave(blocks: int, chunks: int) -> float:
        return pace.item + chunks * max(pace.walking, pace.crowded * blocks / sms)

    plan = schedule.in_waves(*sizes, sms)
    yield Estimate(START + plan.waves * wave(sms, chunks) + wave(jobs - plan.waves * sms, chunks), config, plan)
    if jobs > sms:
        plan = schedule.in_a_relay(*sizes, sms)
        yield Estimate(START + RELAY + plan.waves * wave(sms, chunks) + pace.item + wave(sms, plan.share), config, plan)
    # In a packed row a block catches up only within its first sequence, which may still be all the row.
    saving = 0.95 if is_packed else 1 - pace.catching_up / pace.cut
    for segments in range(2, min(MOST_SEGMENTS, sms // jobs, chunks) + 1):
        plan = schedule.in_segments(*sizes, segments, saving)
        last = max(plan.second, plan.third, plan.fourth)
        longest = max(plan.second * pace.cut, last * pace.catching_up + (chunks - last) * pace.cut)
        yield Estimate(START + pace.item + longest, config, plan)
    both, link = pace.catching_up + pace.cut, LINK + LINK_PART * config.tiles * config.dstate_tile / 64
    segments = min(sms // jobs, chunks - 1, round(math.sqrt(chunks * both / link)))
    if segments > 1 and not is_packed:
        plan = schedule.in_a_chain(*sizes, segments, saving)
        longest = -(-(chunks - plan.lead) // segments) * both
        yield Estimate(START + CHAIN + pace.item + link * (segments - 1) + longest, config, plan)
