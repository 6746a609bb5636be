"""The fused backend's built-in configuration: the way to fill the GPU that a model of its time puts first.

The model's times are microseconds, measured on an H100 in bfloat16. float32 has one measured walk. The rest take narrow
tiles, which barely spill, and the model only chooses their cuts.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from mambatile.runtime.launch import Gpu
from mambatile.ssd.fused.backend import Config
from mambatile.ssd.fused.segment_states import GainConfig
from mambatile.ssd.fused.segments import CATCH_UP, CHAIN, MOST, RELAY, Cuts
from mambatile.ssd.fused.walk import WalkConfig
from mambatile.ssd.fused.workspace import L
from mambatile.ssd.problem import Shape
from mambatile.ssd.tiles import cdiv


class Walker(NamedTuple):
    config: WalkConfig
    start: float  # a block's way into its loop and out of it
    alone: float  # a chunk, with the SM to itself
    crowded: float  # a chunk, among as many blocks as its occupancy allows
    link: float  # chaining one earlier segment
    catching_up: float  # a chunk's state alone, and what that loop costs the walk's
    slowness: float = 1  # of its segment states, against 16-bit ones


class Estimate(NamedTuple):
    time: float
    config: Config


# By the state's columns, and by whether there is a gate. A gate leaves a lone block too few registers for a swap.
HOPPER = {
    (64, False): (
        Walker(WalkConfig(64, 64, True, latency=4), 4.5, 1.22, 1.22, 0.8, 0.58),
        Walker(WalkConfig(64, 64, True, occupancy=2), 5, 1.4, 2.2, 0.8, 0.8),
    ),
    (64, True): (
        Walker(WalkConfig(64, 64, False, latency=3, bulk_states=False), 7, 1.65, 1.65, 1.4, 0.7),
        Walker(WalkConfig(64, 64, True, occupancy=2), 5, 2.0, 2.75, 0.8, 0.7),
    ),
    (128, False): (
        Walker(WalkConfig(64, 128, True, latency=3, bulk_states=False), 6.5, 1.35, 1.35, 3.0, 0.74),
        Walker(WalkConfig(64, 128, True, occupancy=2), 7, 1.65, 2.5, 1.1, 1.3),
    ),
    (128, True): (
        Walker(WalkConfig(64, 128, False, bulk_states=False), 7, 2.0, 2.0, 2.0, 0.8),
        Walker(WalkConfig(64, 128, True, occupancy=2), 7, 2.4, 3.15, 1.1, 1.1),
    ),
    (256, False): (
        Walker(WalkConfig(64, 256), 11, 2.25, 2.25, 2.2, 2.8),
        Walker(WalkConfig(64, 256, bulk_states=False), 16, 2.03, 2.03, 4.0, 2.8),
    ),
    (256, True): (Walker(WalkConfig(64, 256), 11, 3.55, 3.55, 2.2, 2.8),),
}
TF32 = (Walker(WalkConfig(64, 128, True, bulk_states=False), 8, 4.1, 4.1, 3.0, 2.5, slowness=3),)  # with no gate
NARROW = (Walker(WalkConfig(64, 64), 5, 2.0, 2.0, 0.8, 1.0),)

BEFORE_THE_WALK = 6.0  # the call's own time and `prepare`
GAINS_START = 4.0  # what `segment_gains` adds however little it does
RELAY_START = 4.0  # what a launch adds to its blocks' start, since they all wait for the memory together
GAIN_ALONE = 0.45  # a chunk, where too few blocks run to keep the memory busy
GAIN = {64: 0.62, 128: 0.68, 256: 0.85}  # an SM's time for one chunk's, by the state's columns


def best(shape: Shape, gpu: Gpu) -> Estimate:
    chunks, options = cdiv(shape.length, L), []
    for walker in walkers(shape, gpu):
        walks = shape.batch * shape.heads * cdiv(shape.headdim, walker.config.headdim_tile)
        for cuts in ways_to_cut(walks, walker.config.occupancy * gpu.multiprocessors):
            if cuts.segments <= chunks:
                options.append((_time(walker, cuts, walks, chunks, gpu.multiprocessors), walker, cuts))
    time, walker, cuts = min(options, key=lambda option: option[0])
    return Estimate(time * cdiv(shape.dstate, walker.config.dstate_tile), config_of(walker, cuts))


def config_of(walker: Walker, cuts: Cuts) -> Config:
    return Config(cuts, GainConfig(min(128, walker.config.dstate_tile)), walker.config)


def walkers(shape: Shape, gpu: Gpu) -> tuple[Walker, ...]:
    if gpu.arch // 10 != 9:
        return NARROW
    if shape.dtype == torch.float32:
        return TF32 if 64 < shape.dstate <= 128 and shape.headdim > 32 and not shape.gated else NARROW
    found = HOPPER[64 if shape.dstate <= 64 else 128 if shape.dstate <= 128 else 256, shape.gated]
    if shape.headdim <= 32:  # too few rows for Hopper's own matmuls, in a swapped walk and in catching up
        return tuple(each._replace(config=replace(each.config, swap=False), catching_up=each.crowded) for each in found)
    return found


def ways_to_cut(walks: int, slots: int) -> Iterator[Cuts]:
    """`slots` is how many blocks run at once."""
    yield Cuts()
    filling = slots // walks
    counts = {waves * slots // walks for waves in (1, 2, 3)} | {filling >> halvings for halvings in range(8)}
    yield from (Cuts(segments, CHAIN) for segments in sorted(counts) if 1 < segments <= MOST)
    yield from (Cuts(segments, CATCH_UP) for segments in (2, 3, 4, 5, 6, 8) if segments <= filling)
    yield from (Cuts(segments, RELAY) for segments in (2, 3, 4, 6) if slots < walks < 4 * slots)


def _time(walker: Walker, cuts: Cuts, walks: int, chunks: int, multiprocessors: int) -> float:
    segments, slots = cuts.segments, walker.config.occupancy * multiprocessors
    span, start, before = cdiv(chunks, segments), walker.start, BEFORE_THE_WALK
    if cuts.join == CHAIN and segments > 1:
        start += walker.link * (segments - 1) / 2
        gain = GAIN[walker.config.dstate_tile] * walks * (segments - 1) / multiprocessors
        before += GAINS_START + span * max(GAIN_ALONE, gain) * walker.slowness
    elif cuts.join == CATCH_UP:
        start += walker.catching_up * (chunks - span) / 2
    elif cuts.join == RELAY:
        start += RELAY_START
    full, rest = divmod(walks * segments, slots)
    last = start + span * (walker.alone if rest <= multiprocessors else walker.crowded) if rest else 0.0
    return before + full * (start + span * walker.crowded) + last
