"""The decode step's `cutile` backend: which configuration runs for which shape."""

from functools import lru_cache

import torch
from torch import Tensor

from mambatile.runtime.arguments import is_same_memory, next_power_of_2
from mambatile.runtime.launch import Gpu, gpu_of, run
from mambatile.step.problem import Shape, StepProblem
from mambatile.step.state_update import Config, launch

SMALL_BYTES, BLOCKS_PER_SM = 2**16, 5  # of states on each SM, and in a small batch's wave


def forward(problem: StepProblem) -> Tensor:
    x, shape, y, drafts = problem.x, problem.shape, problem.out, problem.drafts
    if y is None:  # no request writes the tokens past the end of cu_seqlens
        new = torch.empty_like if drafts.cu_seqlens is None else torch.zeros_like
        y = new(x, memory_format=torch.contiguous_format)
    elif drafts.parent_tokens is not None and is_same_memory(x, y):  # a tree reads tokens again
        problem = problem._replace(x=x.clone())
    config = built_in(shape, drafts.parent_tokens is not None, gpu_of(x.device))
    run([launch(problem, y, shape, config)], x.device)
    # So that a backward pass which saved what they held refuses.
    torch.autograd.graph.increment_version((drafts.written(problem.state), y))
    return y


@lru_cache(maxsize=4096)
def built_in(shape: Shape, is_tree: bool, gpu: Gpu) -> Config:
    """A small batch waits for memory once, so all its blocks run in one wave. A large one streams, in blocks of 8 KiB.

    With several tokens, each holds registers for its operands, and short blocks leave room for more of them.
    """
    width, itemsize = next_power_of_2(shape.dstate), shape.state_dtype.itemsize if shape.tied else 4
    per_sm = shape.batch * shape.heads * shape.headdim * width // gpu.multiprocessors
    is_small, in_one_wave = per_sm * itemsize <= SMALL_BYTES, next_power_of_2(max(1, per_sm // BLOCKS_PER_SM))
    if shape.tokens == 1:
        elements = min(max(4096 // itemsize, in_one_wave), 4096) if is_small else 8192 // itemsize
        return Config(_channels(shape, elements))
    if is_small and in_one_wave > 1024 and shape.tokens <= 4 and shape.tied and width <= 256 and not is_tree:
        return Config(_channels(shape, 2048), occupancy=8)  # 64 registers, which a tree would spill from
    return Config(_channels(shape, 1024))


def _channels(shape: Shape, elements: int) -> int:
    return min(max(1, elements // next_power_of_2(shape.dstate)), next_power_of_2(shape.headdim))
