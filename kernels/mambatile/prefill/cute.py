"""What a call of prefill's `cute` backend does on the host."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from mambatile.prefill import cutile, items
from mambatile.prefill.problem import PrefillProblem
from mambatile.runtime import launch
from mambatile.runtime.arguments import is_same_memory
from mambatile.runtime.cute.arrays import PAIR, is_aligned
from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd.cute import backend, policy
from mambatile.ssd.cute.config import Config
from mambatile.ssd.cute.schedule import MOST_SEGMENTS, Plan
from mambatile.ssd.problem import Shape
from mambatile.ssd.tiles import optional


def unsupported(problem: PrefillProblem) -> str | None:
    """No reason may depend on the batch, since a request's bits depend on the backend."""
    if reason := backend.unsupported_operands(problem):
        return reason
    if not is_aligned(problem.states, PAIR):
        return f"states has the strides {problem.states.stride()}, and its kernel needs contiguous, aligned rows."
    return None


def yields(problem: PrefillProblem) -> bool:
    """Return whether `auto` takes cuTile for this call on Hopper."""
    return bool(unsupported(problem))


def forward(problem: PrefillProblem) -> Tensor:
    x, out, pool, given = problem.x, problem.out, problem.states, problem.initial_states
    y = out if out is not None and is_aligned(out) else x.new_empty(x.shape)
    requests, gpu = len(problem.cu_seqlens) - 1, launch.gpu_of(x.device)
    config = built_in(problem.shape, requests, gpu)
    teams, pace = policy.count_tiles(problem.shape) // config.tiles, policy.pace_of(config)
    # Catching up reads the x of earlier segments, which their outputs must not overwrite.
    at_once = 1 if is_same_memory(x, y) else max(gpu.multiprocessors // teams, 1)
    rows = min(requests * MOST_SEGMENTS, requests + at_once)
    table = x.new_empty(((1 + rows) | 1, items.COLUMNS), dtype=torch.int32)
    flags = x.new_empty(backend.count_flags(at_once * teams, config), dtype=torch.int32)

    if problem.checkpoint_tokens is not None and len(problem.checkpoint_tokens):
        cutile.write_checkpoints(problem, y)  # before the walk, which overwrites the initial states
    chosen, y_row = (problem.state_indices, problem.has_initial_state), y.unsqueeze(0)
    log_saving = math.log2(1 - pace.catching_up / pace.cut)
    listing = (problem.cu_seqlens, pool, *map(optional, chosen), table, flags, y_row, at_once, log_saving)
    listing += tuple(each is not None for each in (*chosen, given))
    plan = Plan(min(rows * teams, gpu.multiprocessors), teams, 1, 1)
    in_a_row = [
        None if each is None else each.unsqueeze(0) for each in (x, problem.B, problem.C, problem.z, problem.dt)
    ]
    inputs = backend.Inputs._make(
        (*in_a_row, problem.A, problem.D, problem.dt_bias, None, pool if given is None else given)
    )
    launches = [
        Launch(items.list_items, (max(requests + 1, gpu.multiprocessors),), listing, items.OCCUPANCY),
        backend.walk(problem, inputs, config, plan, y_row, pool, table, flags),
    ]
    launch.run(launches, x.device)
    result = y if out is None or y is out else out.copy_(y)
    torch.autograd.graph.increment_version((pool, result))  # so that a backward pass which saved one refuses
    return result


@lru_cache(maxsize=4096)
def built_in(shape: Shape, requests: int, gpu: Gpu) -> Config:
    """Pair the tiles where there are enough requests to fill the GPU with pairs. That changes no arithmetic."""
    *_, paired = configs = policy.configs(shape)
    return paired if requests * policy.count_tiles(shape) >= 4 * gpu.multiprocessors else configs[0]
