"""The fused backend's configuration, and its launches."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd import finite, scaling, sequence_states
from mambatile.ssd.fused import prepare, segment_states
from mambatile.ssd.fused.segment_states import GainConfig
from mambatile.ssd.fused.segments import CATCH_UP, CHAIN, RELAY, Cuts, fit_skew
from mambatile.ssd.fused.walk import AT_A_STOP, IN_A_BRANCH, NOT_AT_ALL, WalkConfig, walk
from mambatile.ssd.fused.workspace import L, allocate
from mambatile.ssd.problem import Result, ScanProblem
from mambatile.ssd.steps import MARK, WEIGHT, Weighing
from mambatile.ssd.tiles import cdiv, fit, optional

# What getting its state costs a block, in chunks of its own walk.
PER_CHUNK_CAUGHT_UP = 1 / 4
PER_COLUMN_CHAINED = 1 / 200  # of a gain, for a block that has its SM to itself


@dataclass(frozen=True)
class Config:
    cuts: Cuts = Cuts()
    segment_gains: GainConfig = GainConfig()
    walk: WalkConfig = WalkConfig()

    @classmethod
    def from_dict(cls, parts: dict[str, dict[str, Any]]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(Cuts(**parts["cuts"]), GainConfig(**parts["segment_gains"]), WalkConfig(**parts["walk"]))


def launches(problem: ScanProblem, result: Result, config: Config, gpu: Gpu) -> list[Launch]:
    shape, tiling, work = problem.shape, config.walk, allocate(problem, config.walk.swap)
    P, N = fit(tiling.headdim_tile, shape.headdim), fit(tiling.dstate_tile, shape.dstate)
    walks, parts = shape.batch * shape.heads * cdiv(shape.headdim, P), cdiv(shape.dstate, N)
    segments = min(config.cuts.segments, work.chunks)
    join = config.cuts.join if segments > 1 else None
    weighing = Weighing(work.tokens, True, L, WEIGHT, weighs_B=False, packed=problem.seq_idx is not None)
    copying, copies = finite.launches(problem.x, problem.B, weighing, gpu)
    found = [prepare.launch(problem, work), *copying]
    found += scaling.launches(problem.x, problem.B, problem.C, problem.A, weighing, work.bounds)

    skew, gained = 0, None
    wave = blocks = walks * segments
    if join == CHAIN:
        skew = fit_skew(N * PER_COLUMN_CHAINED / tiling.occupancy, work.chunks, segments)
        gained = segment_states.allocate(problem, segments)
        found.append(segment_states.launch(problem, work, copies, gained, segments, skew, config.segment_gains))
    elif join == CATCH_UP:
        skew = fit_skew(work.chunks / segments * PER_CHUNK_CAUGHT_UP, work.chunks, segments)
    elif join == RELAY:  # no launch may hold two segments of one walk
        wave = min(walks, tiling.occupancy * gpu.multiprocessors)

    initial, ends = problem.initial_states, problem.cu_seqlens
    inputs = (problem.x, problem.B, problem.C, optional(initial), work.tokens, optional(work.bounds), optional(ends))
    keep = NOT_AT_ALL if ends is None else IN_A_BRANCH if tiling.occupancy == 1 else AT_A_STOP
    options = (initial is not None, problem.seq_idx is not None, keep, join == CHAIN, join == CATCH_UP)
    states = (optional(work.entering), result.final_states, *(gained or (0, 0)))
    common = (
        *inputs,
        *finite.arguments(copies),
        *states,
        segments,
        skew,
        P,
        N,
        *options,
        tiling.swap,
        tiling.latency,
        tiling.bulk_states,
    )

    partial = None
    for n in range(parts):
        last = n == parts - 1
        D, z = (problem.D, problem.z) if last else (None, None)
        y = result.out if last else torch.empty_like(result.out, dtype=torch.float32)
        part = (optional(D), optional(z), optional(partial), y, n, D is not None, z is not None, n > 0)
        for first in range(0, blocks, wave):
            grid = (min(wave, blocks - first),)
            found.append(Launch(walk, grid, (*common, *part, first), tiling.occupancy, tiling.warps))
        partial = y

    if result.varlen_states is not None and work.entering is not None:
        marks = work.tokens[:, 0, MARK]
        chunks = sequence_states.Chunks(
            work.tokens, marks, work.entering, None, by_chunk=False, transposed=not tiling.swap
        )
        found += sequence_states.launches(problem, chunks, copies, result.varlen_states, gpu)
    return found
