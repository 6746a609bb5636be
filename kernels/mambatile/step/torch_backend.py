"""The decode step's `torch` backend: float32 PyTorch, on any device. Only with `Drafts` does it wait for the GPU."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mambatile.runtime.drafts import PLAIN
from mambatile.runtime.pools import write_slots
from mambatile.step.problem import StepProblem

PER_TOKEN = ("x", "dt", "B", "C", "z")


@torch.no_grad()
def forward(problem: StepProblem) -> Tensor:
    if problem.drafts is not PLAIN or problem.tokens is not None:
        return _request_by_request(problem)
    y = _at_once(problem)
    return y if problem.out is None else problem.out.copy_(y)


def _request_by_request(problem: StepProblem) -> Tensor:
    state, x, indices, drafts = problem.state, problem.x, problem.state_batch_indices, problem.drafts
    y = x.new_zeros(x.shape) if problem.out is None else problem.out
    for request in drafts.listed(indices, state, len(x), problem.tokens, drafts.room(indices)):
        if not 0 <= request.slot < len(state):
            for at in request.tokens:
                y[at] = 0 if request.slot < 0 else math.nan
            continue
        after = {-1: state[request.slot, None].clone()}
        for t, (at, parent) in enumerate(zip(request.tokens, request.parents, strict=True)):
            own: Any = {name: each[at][None] for name in PER_TOKEN if (each := getattr(problem, name)) is not None}
            y[at], after[t] = _advance(problem._replace(**own), after[parent])
        for t, place in request.stores:
            if place is None:
                y[request.tokens[t]] = math.nan
            else:
                place.copy_(after[t][0])
    return y


def _at_once(problem: StepProblem) -> Tensor:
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
    _, x, dt, A, B, C, D, z, dt_bias, dt_softplus, *_ = problem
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
