"""What a call of either cuTile backend does on the host."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from mambatile.runtime import launch
from mambatile.runtime.replay import Replay
from mambatile.ssd import three_kernel
from mambatile.ssd.fused import backend as fused
from mambatile.ssd.policy import AnyConfig
from mambatile.ssd.problem import Result, ScanProblem
from mambatile.ssd.space import config_for
from mambatile.ssd.wide import PER_ROW, is_wide, problem_row, row

REPLAYS = 1024
REPLAYED = "cuda"  # the interpreter runs the launchers each time, as they stand

_inputs = attrgetter(*PER_ROW, "A", "D", "dt_bias")
_replays: dict[tuple[Any, ...], Replay] = {}


def forward(problem: ScanProblem, backend: str) -> Result:
    shape, device, inputs = problem.shape, problem.x.device, _inputs(problem)
    gpu = launch.gpu_of(device)
    config = config_for(backend, shape, gpu, device)
    if is_wide(shape, inputs[: len(PER_ROW)]):
        return _row_by_row(problem, config, gpu)

    # Working the launches out takes a quarter of a call's time on the host.
    key = (shape, config, gpu, *[tensor is None for tensor in inputs], bool(problem.dt_softplus), *problem.dt_limit)
    if problem.cu_seqlens is None and (replay := _replays.get(key)):
        launches, (out, final_states) = replay.bind(inputs, device)
        launch.run(launches, device)
        return Result(out, final_states)

    result = _allocate(problem)
    launches = _launches(problem, result, config, gpu)
    launch.run(launches, device)
    given = [id(tensor) for tensor in inputs if tensor is not None]
    if device.type == REPLAYED and problem.cu_seqlens is None and len(set(given)) == len(given):
        if len(_replays) >= REPLAYS:
            _replays.clear()
        _replays[key] = Replay(launches, inputs, result[:2])
    return result


def _allocate(problem: ScanProblem) -> Result:
    x, (batch, _, heads, _, headdim, dstate, *_) = problem.x, problem.shape
    ends, state = problem.cu_seqlens, (heads, headdim, dstate)
    varlen_states = None if ends is None else x.new_empty((len(ends) - 1, *state))
    return Result(x.new_empty(x.shape), x.new_empty((batch, *state), dtype=torch.float32), varlen_states)


def _launches(problem: ScanProblem, result: Result, config: AnyConfig, gpu: launch.Gpu) -> list[launch.Launch]:
    if problem.cu_seqlens is not None and problem.seq_idx is None:
        problem = replace(problem, seq_idx=problem.x.new_zeros((1, problem.shape.length), dtype=torch.int32))
    if isinstance(config, fused.Config):
        return fused.launches(problem, result, config, gpu)
    return three_kernel.launches(problem, result, config, gpu)


def _row_by_row(problem: ScanProblem, config: AnyConfig, gpu: launch.Gpu) -> Result:
    result = _allocate(problem)
    for index in range(problem.shape.batch):
        part = result._replace(out=row(result.out, index), final_states=row(result.final_states, index))
        launch.run(_launches(problem_row(problem, index), part, config, gpu), problem.x.device)
    return result
