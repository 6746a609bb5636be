"""The decode step's `cutile` backend: which configuration runs for which shape."""

from functools import lru_cache

import torch
from torch import Tensor

from mambatile.runtime.arguments import next_power_of_2
from mambatile.runtime.launch import Gpu, gpu_of, run
from mambatile.step.problem import Shape, StepProblem
from mambatile.step.state_update import Config, launch


def forward(problem: StepProblem) -> Tensor:
    x, shape = problem.x, problem.shape
    y, device = torch.empty_like(x, memory_format=torch.contiguous_format), x.device
    run([launch(problem, y, shape, built_in(shape, gpu_of(device)))], device)
    torch.autograd.graph.increment_version(problem.state)  # so that a backward pass which saved the old state refuses
    return y


@lru_cache(maxsize=4096)
def built_in(shape: Shape, gpu: Gpu) -> Config:
    """A small batch waits for memory once, so its blocks are short. A large one streams, in fewer and longer blocks."""
    width, itemsize = next_power_of_2(shape.dstate), shape.state_dtype.itemsize if shape.tied else 4
    small = shape.batch * shape.heads * shape.headdim * width * itemsize <= 4096 * 16 * gpu.multiprocessors
    channels = (4096 if small else 8192) // (width * itemsize)
    return Config(min(max(1, channels), next_power_of_2(shape.headdim)))
