"""The backward pass's built-in configuration.

For bfloat16 on Hopper it is the winners of a search on an H100, put as rules. The rest was chosen by compiled registers
and spills.
"""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Self

import torch

from mambatile.runtime.launch import Gpu
from mambatile.ssd.backward.group_gradients import GroupConfig
from mambatile.ssd.backward.pair_gradients import PairConfig
from mambatile.ssd.backward.runs import Runs
from mambatile.ssd.chunk_cumsum import CumsumConfig
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.policy import three_kernels
from mambatile.ssd.problem import Shape
from mambatile.ssd.three_kernel import Layout
from mambatile.ssd.tiles import cdiv

BLOCK_START = 3  # what a block of `group_gradients` does outside its loop, in heads of that loop
ADDING_RUNS = 4  # likewise, the launches that add a group's runs up
SHORTEST_RUN = 16  # heads, unless the GPU would idle. Each run holds a float32 copy of dB and dC.


@dataclass(frozen=True)
class Config:
    layout: Layout = Layout()
    chunk_cumsum: CumsumConfig = CumsumConfig()
    fwd_pass_state: StateConfig = StateConfig()  # in both directions
    compute_out: OutConfig = OutConfig()  # for the output before a gate
    dx: OutConfig = OutConfig()
    runs: Runs = Runs()
    pair_gradients: PairConfig = PairConfig()
    group_gradients: GroupConfig = GroupConfig()

    @classmethod
    def from_dict(cls, parts: dict[str, dict[str, Any]]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(*(replace(getattr(cls, part.name), **parts[part.name]) for part in fields(cls)))


@lru_cache(maxsize=4096)
def built_in(shape: Shape, gpu: Gpu) -> Config:
    """The kernels that the forward pass has too take that one's configuration."""
    # Behind a gate the gradient may pass float16's range, so it is float32.
    has_16_bit_matmuls = shape.dtype == torch.bfloat16 or (shape.dtype == torch.float16 and not shape.gated)
    shared = three_kernels(shape if has_16_bit_matmuls else shape._replace(dtype=torch.float32), gpu)
    dx, pairs, groups = shared.compute_out, PairConfig(), GroupConfig()
    if gpu.arch // 10 == 9 and has_16_bit_matmuls:
        occupancy, warps = (2, 4) if shape.dstate <= 64 else (1, 8)
        dx = OutConfig(swap=True, latency=3, persistent=True, occupancy=occupancy, warps=warps)
        pairs = PairConfig(latency=5, occupancy=3)
        groups = GroupConfig(headdim_tile=128, latency=5 if shape.headdim <= 128 else 3)
    elif gpu.arch // 10 == 9:  # unswapped, the compiler serialises the matmuls of the reversed kernel
        dx, groups = replace(dx, swap=True), GroupConfig(headdim_tile=32)
    if shared.layout.chunk == 64:
        groups = GroupConfig(dstate_tile=32, warps=4)
    blocks = shape.batch * cdiv(shape.length, shared.layout.chunk) * shape.groups
    blocks *= cdiv(shape.dstate, groups.dstate_tile)
    runs = Runs(_splits(shape.heads // shape.groups, blocks, groups.occupancy * gpu.multiprocessors))
    return Config(**vars(shared), dx=dx, runs=runs, pair_gradients=pairs, group_gradients=groups)


def _splits(heads: int, blocks: int, slots: int) -> int:
    """The number of runs that takes a group's heads through whole waves of blocks soonest."""

    def time(splits: int) -> int:
        return cdiv(blocks * splits, slots) * (BLOCK_START + cdiv(heads, splits)) + ADDING_RUNS * (splits > 1)

    return min(range(1, min(heads, max(1, heads // SHORTEST_RUN, slots // blocks)) + 1), key=time)
