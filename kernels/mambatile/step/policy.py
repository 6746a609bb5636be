"""The decode step's `cutile` backend: which configuration runs for which shape."""

from functools import lru_cache

import torch
from torch import Tensor

from mambatile.runtime.arguments import is_same_memory, next_power_of_2
from mambatile.runtime.launch import Gpu, gpu_of, run
from mambatile.step.problem import Shape, StepProblem
from mambatile.step.state_update import Config, launch


def forward(problem: StepProblem) -> Tensor:
    x, shape, y, drafts = problem.x, problem.shape, problem.out, problem.drafts
    if y is None:  # no request writes the tokens past the end of cu_seqlens
        new = torch.empty_like if drafts.cu_seqlens is None else torch.zeros_like
        y = new(x, memory_format=torch.contiguous_format)
    elif drafts.parent_tokens is not None and is_same_memory(x, y):  # a tree reads tokens again
        problem = problem._replace(x=x.clone())
    run([launch(problem, y, shape, built_in(shape, gpu_of(x.device)))], x.device)
    # So that a backward pass which saved what they held refuses.
    torch.autograd.graph.increment_version((drafts.written(problem.state), y))
    return y


@lru_cache(maxsize=4096)
def built_in(shape: Shape, gpu: Gpu) -> Config:
    """A small batch waits for memory once, so its blocks are short. A large one streams, in fewer and longer blocks.

    With several tokens, each holds registers for its operands, and short blocks leave room for more of them.
    """
    width, itemsize = next_power_of_2(shape.dstate), shape.state_dtype.itemsize if shape.tied else 4
    small = shape.batch * shape.heads * shape.headdim * width * itemsize <= 4096 * 16 * gpu.multiprocessors
    channels = (1024 if shape.tokens > 1 else (4096 if small else 8192) // itemsize) // width
    return Config(min(max(1, channels), next_power_of_2(shape.headdim)))
