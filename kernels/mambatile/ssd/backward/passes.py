"""The backward pass on the host. It keeps nothing from the forward pass but the inputs.

    chunk_cumsum              d, g, the weights and the shares
    fwd_pass_state            the state at each chunk's start
    compute_out, gate_gradients     with a gate: dz, and dy, the gradient before the gate
    fwd_pass_state, reversed  the gradient of the state at each chunk's end, and of the initial one
    pair_gradients            the gradient of the scores, and sums for the steps
    group_gradients           dB and dC, and more sums for the steps
    step_gradients            ddt, and parts of dA, dD and the bias's gradient
    compute_out, reversed     dx

No kernel adds to memory that another block adds to, so each run gives the same bits. dx comes last, and can take the
memory that the states held.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from mambatile.runtime import launch
from mambatile.ssd import chunk_cumsum, compute_out, fwd_pass_state, wide, workspace
from mambatile.ssd.backward import channel_gradients, group_gradients, pair_gradients, step_gradients
from mambatile.ssd.backward.policy import Config
from mambatile.ssd.backward.space import config_for
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.steps import SHARE
from mambatile.ssd.tiles import operand_dtype
from mambatile.ssd.workspace import Operands, Workspace

Gradients = dict[str, Tensor]  # by the name of the input
OF_THE_HEADS = {"dt", "A", "B", "C", "D", "dt_bias"}  # what needs the pairs and the states


def gradients(
    problem: ScanProblem, dout: Tensor | None, dfinal: Tensor | None, wanted: Collection[str]
) -> list[Tensor]:
    """Of the inputs with these names, from those of the output and of the final states."""
    x = problem.x
    # The kernels would load any other layout element by element. The gradient of a sum has strides of 0.
    dout = x.new_zeros(x.shape) if dout is None else dout if dout.stride(3) == 1 else dout.contiguous()
    if wide.is_wide(problem.shape, (dout, dfinal, *(getattr(problem, name) for name in wide.PER_ROW))):
        found = _row_by_row(problem, dout, dfinal, wanted)
    else:
        found = _passes(problem, dout, dfinal, wanted)
    return [found[name].to(getattr(problem, name).dtype) for name in wanted]


def _row_by_row(problem: ScanProblem, dout: Tensor, dfinal: Tensor | None, wanted: Collection[str]) -> Gradients:
    rows = []
    for index in range(problem.shape.batch):
        final = None if dfinal is None else wide.row(dfinal, index)
        rows.append(_passes(wide.problem_row(problem, index), wide.row(dout, index), final, wanted))

    def joined(name: str) -> Tensor:
        parts = [each.pop(name) for each in rows]
        return parts[0] if len(parts) == 1 else torch.cat(parts) if name in wide.PER_ROW else torch.stack(parts).sum(0)

    return {name: joined(name) for name in wanted}


def _passes(problem: ScanProblem, dy: Tensor, dfinal: Tensor | None, wanted: Collection[str]) -> Gradients:
    x, shape, device = problem.x, problem.shape, problem.x.device
    gpu = launch.gpu_of(device)
    config, found = config_for(shape, gpu, device), {}
    work = workspace.allocate(problem, config.layout.chunk, config.layout.head_major, values=SHARE + 1)
    # Each walk ends here, and the last one leaves the initial state's gradient.
    end = found["initial_states"] = x.new_empty((shape.batch, shape.heads, *shape[4:6]), dtype=torch.float32)

    def run(*launches: launch.Launch) -> None:
        launch.run(list(launches), device)

    def walked(operands: Operands) -> Tensor:
        states = workspace.allocate_states(problem, work)
        run(fwd_pass_state.launch(shape, operands, work, states, end, config.fwd_pass_state))
        return states

    def output(operands: Operands, states: Tensor, dtype: torch.dtype, tiling: compute_out.OutConfig) -> Tensor:
        out = wide.fitted(x.new_empty(x.shape, dtype=dtype))
        run(compute_out.launch(shape, operands, work, states, out, tiling, gpu))
        return out

    run(chunk_cumsum.launch(problem, work, config.chunk_cumsum))
    ungated = Operands.of(problem)._replace(z=None)
    states = walked(ungated)
    if problem.z is not None:
        dout, dy = dy, output(ungated, states, operand_dtype(x.dtype), config.compute_out)
        found["z"] = wide.fitted(problem.z.new_empty(x.shape))
        run(channel_gradients.gate_launch(dout, problem.z, dy, found["z"]))
    reverse = Operands(dy, problem.C, problem.B, problem.D, None, dfinal, reverse=True)
    dstates = walked(reverse)
    if not OF_THE_HEADS.isdisjoint(wanted):
        found |= _of_the_heads(problem, dy, work, states, dstates, config, wanted)
    del states
    if "x" in wanted:
        found["x"] = output(reverse, dstates, x.dtype, config.dx)
    return found


def _of_the_heads(
    problem: ScanProblem,
    dy: Tensor,
    work: Workspace,
    states: Tensor,
    dstates: Tensor,
    config: Config,
    wanted: Collection[str],
) -> Gradients:
    shape, D = problem.shape, problem.D
    splits = min(config.runs.splits, shape.heads // shape.groups)
    pairs = pair_gradients.allocate(problem, work, shape.groups * splits, config.pair_gradients)
    groups = group_gradients.allocate(problem, work, shape.groups * splits, config.group_gradients)
    steps = step_gradients.allocate(problem, work)
    launches = [
        pair_gradients.launch(problem, dy, work, pairs, config.pair_gradients),
        group_gradients.launch(problem, dy, work, (states, dstates, pairs.dscores), groups, config.group_gradients),
        step_gradients.launch(problem, work, pairs.sums, groups.sums, steps),
    ]
    launch.run(launches, dy.device)

    dB, dC = (each if splits == 1 else each.unflatten(2, (-1, splits)).sum(3).to(shape.dtype) for each in groups[:2])
    found = {"dt": steps.ddt, "B": dB, "C": dC}
    # Summed apart, since an operator's results may share no memory.
    found |= {name: steps.parts[:, line].sum(0) for line, name in enumerate(step_gradients.PARTS) if name in wanted}
    if "D" in wanted and D is not None and D.ndim == 2:
        parts = channel_gradients.allocate_skip_parts(problem.x)
        launch.run([channel_gradients.skip_launch(dy, problem.x, parts)], dy.device)
        found["D"] = parts.sum((0, 1))
    return found
