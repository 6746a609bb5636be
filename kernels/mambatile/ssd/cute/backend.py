"""What a call of the `cute` backend does on the host."""

from functools import cache, lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mambatile.runtime import launch
from mambatile.runtime.cute.kernels import CuteKernel
from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd import policy as cutile_policy
from mambatile.ssd import space
from mambatile.ssd.cute import policy
from mambatile.ssd.cute.call import NO_ARRAY, array_of
from mambatile.ssd.cute.config import Config
from mambatile.ssd.cute.schedule import Plan
from mambatile.ssd.problem import Result, ScanProblem, Shape

ALIGNMENT = 8  # elements, for TMA's 16 bytes
PAIR = 2  # elements of a state, which a thread moves at once
AHEAD = 0


class Options(Protocol):
    shape: Shape
    z: Tensor | None
    dt_softplus: bool
    dt_limit: tuple[float, float]


class Inputs(NamedTuple):
    """Those with tokens have a batch axis."""

    x: Tensor
    B: Tensor
    C: Tensor
    z: Tensor | None
    dt: Tensor
    A: Tensor
    D: Tensor | None
    dt_bias: Tensor | None
    seq_idx: Tensor | None
    sources: Tensor | None


def unsupported(problem: ScanProblem) -> str | None:
    if problem.cu_seqlens is not None:
        return "its kernel does not return each sequence's state; mamba_chunk_scan_varlen does that."
    return unsupported_operands(problem)


def unsupported_operands(problem: Options) -> str | None:
    if problem.z is not None and problem.z.dtype != problem.shape.dtype:
        return f"z is {problem.z.dtype}, and its kernel takes a z of the matmuls' dtype."
    return policy.unsupported(problem.shape)


def yields(problem: ScanProblem) -> bool:
    """Return whether `auto` takes cuTile for this call on Hopper."""
    if unsupported(problem) or problem.is_empty or space.is_fixed():
        return True
    return _is_slower(problem.shape, problem.seq_idx is not None, launch.gpu_of(problem.x.device))


@lru_cache(maxsize=4096)
def _is_slower(shape: Shape, is_packed: bool, gpu: Gpu) -> bool:
    return policy.chosen(shape, is_packed, gpu).time > cutile_policy.time_on_hopper(shape, gpu)


def forward(problem: ScanProblem) -> Result:
    x, shape, device = problem.x, problem.shape, problem.x.device
    _, config, plan = policy.chosen(shape, problem.seq_idx is not None, launch.gpu_of(device))
    y = x.new_empty(x.shape)
    final = x.new_empty((shape.batch, shape.heads, shape.headdim, shape.dstate), dtype=torch.float32)
    flags = x.new_zeros(count_flags(plan.blocks, config), dtype=torch.int32) if plan.is_relay else None
    by_head = (problem.A, problem.D, problem.dt_bias)
    inputs = Inputs(x, problem.B, problem.C, problem.z, problem.dt, *by_head, problem.seq_idx, problem.initial_states)
    launch.run([walk(problem, inputs, config, plan, y, final, None, flags)], device)
    return Result(y, final)


def walk(
    problem: Options, inputs: Inputs, config: Config, plan: Plan, y: Tensor, targets: Tensor, items: Tensor | None,
    flags: Tensor | None,
) -> Launch:  # fmt: skip
    """The launch's arguments are numbers, and after those the copies whose addresses are among them."""
    x, B, C, z, sources = copies = *(_aligned(each, ALIGNMENT) for each in inputs[:4]), _aligned(inputs.sources, PAIR)
    arrays = (*map(_mapped, (x, B, C, y, z)), *map(array_of, (*inputs[4:9], sources, targets, items, flags)))
    sizes, (low, high) = (*problem.shape[:6], int(problem.dt_softplus), AHEAD), problem.dt_limit
    return Launch(_kernel(config), (plan.blocks,), ((arrays, sizes, plan, float(low), float(high)), copies))


def count_flags(blocks: int, config: Config) -> int:
    return 1 + 4 * config.tiles * blocks


def is_aligned(tensor: Tensor, elements: int) -> bool:
    """Return whether each row is contiguous, and starts on a multiple of so many elements."""
    *outer, inner = tensor.stride()
    if inner != 1 or tensor.data_ptr() % (elements * tensor.itemsize):
        return False
    return all(size == 1 or (stride and not stride % elements) for size, stride in zip(tensor.shape, outer))  # noqa: B905


def _aligned(tensor: Tensor | None, elements: int) -> Tensor | None:
    if tensor is None or is_aligned(tensor, elements):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _mapped(tensor: Tensor | None) -> tuple[int, ...]:
    """An axis of size 1 may have any stride, but TMA takes only aligned ones."""
    if tensor is None:
        return NO_ARRAY
    (batch, length, heads, _), (of_batch, of_token, of_head, _) = tensor.shape, tensor.stride()
    strides = of_batch if batch > 1 else 8, of_token if length > 1 else 8, of_head if heads > 1 else 8
    return tensor.data_ptr(), 1, *strides


@cache
def _kernel(config: Config) -> CuteKernel:
    return CuteKernel("hopper_walk", "mambatile.ssd.cute.kernel", config)
