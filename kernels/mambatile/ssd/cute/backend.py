"""What a call of the `cute` backend does on the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mambatile.runtime import launch
from mambatile.runtime.backends import Prepared
from mambatile.runtime.cute.arrays import NO_ARRAY, PAIR, aligned, array_of, is_aligned, mapped
from mambatile.runtime.cute.kernels import CuteKernel
from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd import policy as cutile_policy
from mambatile.ssd import space
from mambatile.ssd.cute import policy
from mambatile.ssd.cute.config import Config
from mambatile.ssd.cute.schedule import Plan
from mambatile.ssd.problem import Result, ScanProblem, Shape

# How cuTile's time compares with its own estimate, which knows no dtype. The margin is for the error of both.
IN_FLOAT16, PACKED, MARGIN = 1.3, 1.1, 0.95

Tensors = tuple[Tensor | None, ...]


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
    scale = MARGIN * (IN_FLOAT16 if shape.dtype == torch.float16 else 1) * (PACKED if is_packed else 1)
    return policy.chosen(shape, is_packed, gpu).time > scale * cutile_policy.time_on_hopper(shape, gpu)


def forward(problem: ScanProblem) -> Result:
    x, device = problem.x, problem.x.device
    _, config, plan = policy.chosen(problem.shape, problem.seq_idx is not None, launch.gpu_of(device))
    y, final, flags, links = _new_arrays(x, problem.shape, config, plan)
    by_head = (problem.A, problem.D, problem.dt_bias)
    inputs = Inputs(x, problem.B, problem.C, problem.z, problem.dt, *by_head, problem.seq_idx, problem.initial_states)
    launch.run([walk(problem, inputs, config, plan, y, final, None, flags, links)], device)
    return Result(y, final)


def prepare(problem: ScanProblem) -> Prepared:
    """Return `forward` as a function of the operator's arguments. It reads only their addresses."""
    shape, device = problem.shape, problem.x.device
    _, config, plan = policy.chosen(shape, problem.seq_idx is not None, launch.gpu_of(device))
    kernel, scalars = replace(_kernel(config), bind=_remembering_bind()), _scalars(problem, config, plan)
    by_tma, states = (problem.x, problem.B, problem.C, problem.z), problem.initial_states
    needs_copies = any(each is not None and not is_aligned(each) for each in by_tma)
    needs_copies |= states is not None and not is_aligned(states, PAIR)

    def run(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, _: int, *rest: Any) -> Result:
        D, z, dt_bias, initial, seq_idx = rest[:5]
        given = (x, B, C, z, dt, A, D, dt_bias, seq_idx, initial)
        y, final, flags, links = _new_arrays(x, shape, config, plan)
        arrays = _arrays(_aligned(given) if needs_copies else given, y, final, None, flags, links)
        launch.run([Launch(kernel, (plan.blocks,), arrays + scalars)], device)
        return Result(y, final)

    return Prepared(run, lambda: not space.is_fixed())


def walk(
    problem: Options, inputs: Inputs, config: Config, plan: Plan, y: Tensor, targets: Tensor, items: Tensor | None,
    flags: Tensor | None, links: Tensor | None = None,
) -> Launch:  # fmt: skip
    arrays = _arrays(_aligned(inputs), y, targets, items, flags, links)
    return Launch(_kernel(config), (plan.blocks,), arrays + _scalars(problem, config, plan))


def _aligned(inputs: Tensors) -> Tensors:
    return *map(aligned, inputs[:4]), *inputs[4:9], aligned(inputs[9], PAIR)


def _arrays(inputs: Tensors, y: Tensor, *rest: Tensor | None) -> Tensors:
    """Return them in the order of `call.Arrays`."""
    return *inputs[:3], y, *inputs[3:], *rest


def _scalars(problem: Options, config: Config, plan: Plan) -> tuple[Any, ...]:
    sizes, (low, high) = (*problem.shape[:6], int(problem.dt_softplus), policy.pace_of(config).ahead), problem.dt_limit
    return sizes, plan, float(low), float(high)


def _new_arrays(x: Tensor, shape: Shape, config: Config, plan: Plan) -> tuple[Tensor, Tensor, Any, Any]:
    """Return y and the final states, then the flags and the links if the plan has them."""
    y, device = torch.empty_like(x, memory_format=torch.contiguous_format), x.device  # half the time of `new_empty`
    final = torch.empty(shape.batch, shape.heads, shape.headdim, shape.dstate, dtype=torch.float32, device=device)
    flags = links = None
    if plan.is_relay or plan.is_chain:
        flags = torch.zeros(count_flags(plan.blocks, config), dtype=torch.int32, device=device)
    if plan.is_chain:
        links = torch.empty(plan.blocks * config.tiles * config.link_bytes // 4, dtype=torch.float32, device=device)
    return y, final, flags, links


def count_flags(blocks: int, config: Config) -> int:
    return 1 + 4 * config.tiles * blocks


def _bind(*arguments: Any) -> tuple[Any, ...]:
    return (*map(mapped, arguments[:5]), *map(array_of, arguments[5:-4])), *arguments[-4:]


def _remembering_bind() -> Callable[..., tuple[Any, ...]]:
    """Return a `_bind` that takes the dtypes and strides of its first call for all later ones."""
    layouts: list[tuple[int, ...]] = []

    def bind(*arguments: Any) -> tuple[Any, ...]:
        if not layouts:
            layouts[:] = [each[1:] for each in _bind(*arguments)[0]]
        pairs = zip(arguments, layouts)  # noqa: B905
        return tuple([NO_ARRAY if each is None else (each.data_ptr(), *rest) for each, rest in pairs]), *arguments[-4:]

    return bind


@cache
def _kernel(config: Config) -> CuteKernel:
    return CuteKernel("hopper_walk", "mambatile.ssd.cute.kernel", config, _bind)
