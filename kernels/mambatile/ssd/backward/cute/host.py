"""Which calls `hopper_gradients` takes, and its launch."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from mambatile.runtime.backends import asked_for, cute_obstacle
from mambatile.runtime.cute.arrays import ALIGNMENT, array_of, is_aligned, mapped
from mambatile.runtime.cute.kernels import CuteKernel
from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd.backward import policy
from mambatile.ssd.backward.cute.call import DSTATE_TILES, Config, L, P, Sizes, count_items
from mambatile.ssd.backward.group_gradients import Walk
from mambatile.ssd.backward.runs import Runs
from mambatile.ssd.backward.step_gradients import Steps
from mambatile.ssd.problem import ScanProblem, Shape
from mambatile.ssd.tiles import cdiv
from mambatile.ssd.workspace import Workspace

# In turns of a block: an item's start and end; writing and adding up its float32 dB and dC; the launch for that.
ITEM, PARTIAL, ADDING = 1.5, 3.0, 1.5
LONGEST_RUN = 128  # turns. Each may move a sum in the `stash` by 2^-15 of it: in all, by one rounding to bfloat16.


def serves(problem: ScanProblem, dout: Tensor, into: Mapping[str, Tensor]) -> bool:
    (*_, headdim, dstate), device = problem.shape[:6], dout.device
    moved = (problem.x, problem.B, problem.C, dout, *(into[name] for name in "xBC" if name in into))
    return (
        asked_for() in ("auto", "cute")
        and (problem.D is None or problem.D.ndim == 1)
        and headdim % ALIGNMENT == dstate % ALIGNMENT == 0
        and headdim <= 2 * P
        and dstate <= DSTATE_TILES[-1]
        and not cute_obstacle(device)
        and all(each.dtype == torch.bfloat16 and is_aligned(each) for each in moved)
    )


@lru_cache(maxsize=4096)
def config_for(shape: Shape, gpu: Gpu, side_by_side: bool) -> policy.Config:
    """Return the configuration of the kernels around it."""
    walked = shape._replace(batch=2 * shape.batch) if side_by_side else shape
    tiling = policy.built_in(walked, gpu).fwd_pass_state
    return replace(policy.built_in(shape, gpu), fwd_pass_state=tiling, runs=Runs(_count_splits(shape, gpu)))


def _count_splits(shape: Shape, gpu: Gpu) -> int:
    """Return the number of runs that takes a group's heads through whole waves of blocks soonest."""
    items, heads = shape.batch * cdiv(shape.length, L) * shape.groups, shape.heads // shape.groups

    def time(splits: int) -> float:
        turns = cdiv(heads, splits) * cdiv(shape.headdim, P) + ITEM + PARTIAL * (splits > 1)
        return cdiv(items * splits, gpu.multiprocessors) * turns + ADDING * (splits > 1)

    least = cdiv(heads * cdiv(shape.headdim, P), LONGEST_RUN)
    most = min(heads, max(least, heads // policy.SHORTEST_RUN, gpu.multiprocessors // items))
    return min(range(least, most + 1), key=time)


def launch(
    problem: ScanProblem, dy: Tensor, work: Workspace, walks: tuple[Walk, Walk], results: tuple[Tensor, Tensor, Tensor],
    steps: Steps, gpu: Gpu,
) -> Launch:  # fmt: skip
    """`results` are dx, and each run's dB and dC."""
    shape, (dx, dB, dC), (forward, backward) = problem.shape, results, walks
    _, B_copy, B_is_copied = forward.copies or (None, problem.B, None)
    dy_copy, C_copy, C_is_copied = backward.copies or (dy, problem.C, None)
    operands = (problem.x, dy, dy_copy, problem.B, B_copy, problem.C, C_copy, dx)
    by_head = (problem.dt, problem.A, problem.D, problem.dt_bias)
    arrays = (work.tokens, work.marks, B_is_copied, C_is_copied, *by_head, dB, dC, *steps)
    sizes = Sizes._make((*shape[:6], int(problem.dt_softplus), work.chunks, dB.shape[2] // shape.groups, 0))
    sizes = sizes._replace(blocks=min(count_items(sizes), gpu.multiprocessors))
    kernel = _kernel(Config(next(size for size in DSTATE_TILES if size >= shape.dstate)))
    states = (each.states.values for each in walks)
    return Launch(kernel, (sizes.blocks,), (*operands, *states, *arrays, sizes, *map(float, problem.dt_limit)))


def _bind(*arguments: Any) -> tuple[Any, ...]:
    moved = (*arguments[:8], *(each.transpose(1, 2) for each in arguments[8:10]))
    return (*map(mapped, moved),), (*map(array_of, arguments[10:-3]),), *arguments[-3:]


@cache
def _kernel(config: Config) -> CuteKernel:
    return CuteKernel("hopper_gradients", "mambatile.ssd.backward.cute.kernel", config, _bind)
