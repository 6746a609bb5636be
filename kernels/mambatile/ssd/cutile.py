"""What a call of either cuTile backend does on the host."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mambatile.runtime import launch
from mambatile.runtime.replay import replayed
from mambatile.ssd import finite, three_kernel
from mambatile.ssd.fused import backend as fused
from mambatile.ssd.policy import AnyConfig
from mambatile.ssd.problem import PER_ROW, TENSORS, Result, ScanProblem
from mambatile.ssd.space import config_for
from mambatile.ssd.wide import is_wide, problem_row


def forward(problem: ScanProblem, backend: str) -> Result:
    problem = finite.with_exchangeable_operands(problem)
    shape, device, inputs = problem.shape, problem.x.device, problem.tensors
    gpu = launch.gpu_of(device)
    config = config_for(backend, shape, gpu, device)
    if is_wide(shape, inputs[: len(PER_ROW)]):
        return _row_by_row(problem, config, gpu)
    if problem.cu_seqlens is not None:
        result = _allocate(problem)
        launch.run(_launches(problem, result, config, gpu), device)
        return result
    # Working the launches out would take a quarter of a call's time on the host.
    key = (shape, config, gpu, *[tensor is None for tensor in inputs], bool(problem.dt_softplus), *problem.dt_limit)
    return Result(*replayed(key, partial(_plan, problem, config, gpu), inputs, device))


def _plan(
    like: ScanProblem, config: AnyConfig, gpu: launch.Gpu, *inputs: Any
) -> tuple[list[launch.Launch], tuple[Tensor, Tensor]]:
    problem = replace(like, **dict(zip(TENSORS, inputs, strict=True)))
    result = _allocate(problem)
    return _launches(problem, result, config, gpu), result[:2]


def _allocate(problem: ScanProblem) -> Result:
    x, (batch, _, heads, _, headdim, dstate, *_) = problem.x, problem.shape
    ends, state = problem.cu_seqlens, (heads, headdim, dstate)
    varlen_states = None if ends is None else x.new_empty((len(ends) - 1, *state))
    return Result(x.new_empty(x.shape), x.new_empty((batch, *state), dtype=torch.float32), varlen_states)


def _launches(problem: ScanProblem, result: Result, config: AnyConfig, gpu: launch.Gpu) -> list[launch.Launch]:
    if isinstance(config, fused.Config):
        return fused.launches(problem, result, config, gpu)
    return three_kernel.launches(problem, result, config, gpu)


def _row_by_row(problem: ScanProblem, config: AnyConfig, gpu: launch.Gpu) -> Result:
    result = _allocate(problem)
    for index in range(problem.shape.batch):
        part = result._replace(out=result.out[index, None], final_states=result.final_states[index, None])
        launch.run(_launches(problem_row(problem, index), part, config, gpu), problem.x.device)
    return result
