"""The backward pass on the host. It keeps nothing from the forward pass but the inputs.

    chunk_cumsum              d, g, the weights and the shares
    fwd_pass_state            the state at each chunk's start
    compute_out, gate_gradients     with a gate: dz, and dy, the gradient before the gate
    fwd_pass_state, reversed  the gradient of the state at each chunk's end, and of the initial one
    pair_gradients            the gradient of the scores, and sums for the steps
    group_gradients           dB and dC, and more sums for the steps
    step_gradients            ddt, and parts of dA, dD and the bias's gradient
    head_totals, run_totals   the sums of those parts, and of a group's runs
    compute_out, reversed     dx

No kernel adds to memory that another block adds to, so each run gives the same bits. dx comes last, and can take the
memory that the states held. Where it serves, `hopper_gradients` takes the place of the three `_gradients` and of dx's,
and `both_walks` that of the two walks.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mambatile.runtime.launch import Gpu, Launch, gpu_of
from mambatile.runtime.registration import new_contiguous
from mambatile.runtime.replay import replayed
from mambatile.ssd import chunk_cumsum, compute_out, finite, fwd_pass_state, wide, workspace
from mambatile.ssd.backward import (
    both_walks,
    channel_gradients,
    group_gradients,
    pair_gradients,
    step_gradients,
    totals,
)
from mambatile.ssd.backward.cute import host as hopper
from mambatile.ssd.backward.group_gradients import Walk
from mambatile.ssd.backward.policy import Config
from mambatile.ssd.backward.space import config_for, is_fixed
from mambatile.ssd.problem import PER_ROW, TENSORS, ScanProblem
from mambatile.ssd.steps import SHARE
from mambatile.ssd.tiles import operand_dtype
from mambatile.ssd.workspace import Operands, Workspace

Gradients = dict[str, Tensor]  # by the name of the input
OF_THE_HEADS = {"dt", "A", "B", "C", "D", "dt_bias"}  # what needs the pairs and the states


def gradients(
    problem: ScanProblem,
    dout: Tensor | None,
    dfinal: Tensor | None,
    wanted: Collection[str],
    into: Mapping[str, Tensor] = {},
) -> list[Tensor]:
    """Of the inputs with these names, from those of the output and of the final states.

    `into` may hold the memory for some that are wanted, of x, dt, B, C and z.
    """
    x, inputs = problem.x, problem.tensors
    # The kernels would load any other layout element by element. The gradient of a sum has strides of 0.
    dout = x.new_zeros(x.shape) if dout is None else dout if dout.stride(3) == 1 else dout.contiguous()
    if wide.is_wide(problem.shape, (dout, dfinal, *inputs[: len(PER_ROW)], *into.values())):
        found = _row_by_row(problem, dout, dfinal, wanted, into)
    else:
        found = _passes(problem, dout, dfinal, wanted, into)
    dtypes = [getattr(problem, name).dtype for name in wanted]
    return [each if each.dtype == dtype else each.to(dtype) for each, dtype in zip(found, dtypes, strict=True)]


def _row_by_row(
    problem: ScanProblem, dout: Tensor, dfinal: Tensor | None, wanted: Collection[str], into: Mapping[str, Tensor]
) -> list[Tensor]:
    own = [name for name in wanted if name in PER_ROW and name != "initial_states"]
    whole = {name: into[name] if name in into else new_contiguous(getattr(problem, name)) for name in own}
    summed: dict[str, Any] = {name: getattr(problem, name).float() for name in wanted if name not in PER_ROW}
    rows = []
    for index in range(problem.shape.batch):
        one, final = (
            replace(wide.problem_row(problem, index), **summed),
            None if dfinal is None else wide.row(dfinal, index),
        )
        parts = {name: each[index, None] for name, each in whole.items()}
        rows.append(_passes(one, wide.row(dout, index), final, wanted, parts))
    return [
        whole[name] if name in whole else torch.stack(parts).sum(0) if name in summed else torch.cat(parts)
        for name, parts in zip(wanted, zip(*rows, strict=True), strict=True)
    ]


def _passes(
    problem: ScanProblem, dout: Tensor, dfinal: Tensor | None, wanted: Collection[str], into: Mapping[str, Tensor]
) -> list[Tensor]:
    shape, device = problem.shape, problem.x.device
    if problem.seq_idx is not None:
        problem, dout = finite.with_exchangeable_operands(problem), finite.exchangeable(dout)
    gpu, inputs = gpu_of(device), (*problem.tensors, dout, dfinal, *into.values())
    is_fused = not is_fixed() and not OF_THE_HEADS.isdisjoint(wanted) and hopper.serves(problem, dout, into)
    side_by_side = is_fused and both_walks.serves(problem, gpu)
    config = hopper.config_for(shape, gpu, side_by_side) if is_fused else config_for(shape, gpu, device)
    by_channel = problem.D is not None and problem.D.ndim == 2
    dtypes = [None if each is None else each.dtype for each in inputs]
    key = (shape, config, gpu, tuple(wanted), tuple(into), by_channel, *dtypes, problem.dt_softplus, *problem.dt_limit)
    plan = partial(_plan, problem, config, is_fused, side_by_side, gpu, wanted, [*into])
    found = replayed((key, is_fused, side_by_side), plan, inputs, device)
    return [each.sum((0, 1)) if by_channel and name == "D" else each for name, each in zip(wanted, found, strict=True)]


def _plan(
    like: ScanProblem, config: Config, is_fused: bool, side_by_side: bool, gpu: Gpu, wanted: Collection[str],
    given: list[str], *inputs: Any,
) -> tuple[list[Launch], list[Tensor]]:  # fmt: skip
    problem = replace(like, cu_seqlens=None, **dict(zip(TENSORS, inputs, strict=False)))
    dy, dfinal, *into = inputs[len(TENSORS) :]
    x, shape = problem.x, problem.shape
    found = {name: new_contiguous(each) for name in TENSORS if (each := getattr(problem, name)) is not None}
    found |= zip(given, into, strict=True)
    work = workspace.allocate(problem, config.layout.chunk, config.layout.head_major, values=SHARE + 1)
    # Each walk ends here, and the last one leaves the initial state's gradient.
    end = found["initial_states"] = x.new_empty((shape.batch, shape.heads, *shape[4:6]), dtype=torch.float32)
    launches, tiling = [chunk_cumsum.launch(problem, work, config.chunk_cumsum)], config.fwd_pass_state

    def walked(operands: Operands, spare: Tensor | None) -> tuple[Operands, Walk]:
        copying, copies = finite.launches(operands.x, operands.B, work.weighing(operands.reverse), gpu, spare)
        operands = operands._replace(copies=copies)
        states = fwd_pass_state.allocate(shape, operands, work, tiling)
        launches.extend(copying)
        if not side_by_side:
            launches.extend(fwd_pass_state.launches(problem, operands, work, states, end, tiling))
        return operands, Walk(states, copies)

    ungated, forward = walked(Operands.of(problem)._replace(z=None), None)
    if problem.z is not None:
        dout, dy = dy, finite.new_copy(x.new_empty(x.shape, dtype=operand_dtype(x.dtype)))
        launches.append(compute_out.launch(shape, ungated, work, forward.states, dy, config.compute_out, gpu))
        launches.append(channel_gradients.gate_launch(dout, problem.z, dy, found["z"]))
    # dx is written last, each tile after its dy is read. Until then its memory can hold the copy of dy.
    spare = found["x"] if dy.dtype == x.dtype and finite.is_exchangeable(found["x"]) else None
    reverse, backward = walked(Operands(dy, problem.C, problem.B, problem.D, None, dfinal, reverse=True), spare)
    if side_by_side:
        states = forward.states, backward.states
        launches.append(both_walks.launch(shape, (ungated, reverse), work, states, end, tiling))
    if not OF_THE_HEADS.isdisjoint(wanted):
        launches += _of_the_heads(problem, dy, work, (forward, backward), config, found, gpu if is_fused else None)
    if "D" in wanted and found["D"].ndim == 2:
        found["D"] = channel_gradients.allocate_skip_parts(x)
        launches.append(channel_gradients.skip_launch(dy, x, found["D"]))
    if "x" in wanted and not is_fused:
        launches.append(compute_out.launch(shape, reverse, work, backward.states, found["x"], config.dx, gpu))
    return launches, [found[name] for name in wanted]


def _of_the_heads(
    problem: ScanProblem, dy: Tensor, work: Workspace, walks: tuple[Walk, Walk], config: Config, found: Gradients,
    fused_on: Gpu | None,
) -> list[Launch]:  # fmt: skip
    shape, dB, dC = problem.shape, found["B"], found["C"]
    runs = shape.groups * min(config.runs.splits, shape.heads // shape.groups)
    groups = group_gradients.allocate(problem, work, dB, dC, runs, config.group_gradients)
    steps = step_gradients.allocate(problem, work, found["dt"])
    if fused_on:
        launches = [hopper.launch(problem, dy, work, walks, (found["x"], groups.dB, groups.dC), steps, fused_on)]
    else:
        pairs = pair_gradients.allocate(problem, work, runs, config.pair_gradients)
        launches = [
            pair_gradients.launch(problem, dy, work, pairs, config.pair_gradients),
            group_gradients.launch(problem, dy, work, (*walks, pairs.dscores), groups, config.group_gradients),
            step_gradients.launch(problem, work, pairs.sums, groups.sums, steps),
        ]
    # A sum that no input has goes to spare memory.
    sums = [found[n] if n in found and found[n].ndim == 1 else new_contiguous(problem.A) for n in step_gradients.PARTS]
    return [
        *launches,
        totals.of_heads(steps.parts, *sums),
        *([totals.of_runs(groups.dB, groups.dC, dB, dC)] if runs > shape.groups else []),
    ]
