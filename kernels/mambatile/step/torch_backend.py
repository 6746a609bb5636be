"""The decode step's `torch` backend: float32 PyTorch, on any device. It never waits for the GPU."""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mambatile.runtime.pools import write_slots
from mambatile.step.problem import StepProblem


@torch.no_grad()
def forward(problem: StepProblem) -> Tensor:
    state, x, indices = problem.state, problem.x, problem.state_batch_indices
    if indices is None:
        y, new = _advance(problem, state[: len(x)])
        state[: len(x)] = new
        return y
    known = (indices >= 0) & (indices < len(state))
    y = x.new_zeros(x.shape).masked_fill_((indices >= len(state))[:, None, None], math.nan)
    if not len(state) or not len(x):
        return y
    stepped, new = _advance(problem, state[indices.clamp(0, len(state) - 1).long()])
    write_slots(state, indices, new)
    return torch.where(known[:, None, None], stepped, y)


def _advance(problem: StepProblem, old: Tensor) -> tuple[Tensor, Tensor]:
    _, x, dt, A, B, C, D, z, dt_bias, dt_softplus, _ = problem
    step = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
    step = softplus(step) if dt_softplus else step
    into, out_of = (each.float().repeat_interleave(x.shape[1] // B.shape[1], dim=1)[:, :, None] for each in (B, C))
    new = (A.float() * step[..., None]).exp() * old.float() + (step * x.float())[..., None] * into
    y = (new * out_of).sum(-1)
    if D is not None:
        y = y + D.float() * x.float()
    if z is not None:
        y = y * silu(z.float())
    return y.to(x.dtype).contiguous(), new
