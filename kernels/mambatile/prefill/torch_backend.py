"""Prefill's `torch` backend: the scan's, on one request after another. It reads the indices on the host."""

import math

import torch
from torch import Tensor

from mambatile.prefill.problem import PrefillProblem
from mambatile.runtime.pools import Request
from mambatile.ssd import torch_backend
from mambatile.ssd.problem import Result, ScanProblem


@torch.no_grad()
def forward(problem: PrefillProblem) -> Tensor:
    x, pool = problem.x, problem.states
    y = x.new_zeros(x.shape)
    for request in problem.requests.listed(len(x)) if x.numel() else ():
        initial = _initial(problem, request)
        for token, slot in request.checkpoints:
            pool[slot] = _scan(problem, slice(request.begin, token + 1), initial).final_states[0]
        result = _scan(problem, slice(request.begin, request.end), initial)
        y[request.begin : request.end] = result.out[0]
        if 0 <= request.slot < len(pool):
            pool[request.slot] = result.final_states[0]
    return y if problem.out is None else problem.out.copy_(y)


def _initial(problem: PrefillProblem, request: Request) -> Tensor | None:
    pool, given = problem.states, problem.initial_states
    if request.slot >= len(pool):
        return pool.new_full((1, *pool.shape[1:]), math.nan)
    if not request.has_initial_state or (given is None and request.slot < 0):
        return None
    return pool[request.slot, None] if given is None else given[request.number, None]


def _scan(problem: PrefillProblem, tokens: slice, initial: Tensor | None) -> Result:
    # Copies, since the rounding of a matmul may depend on where its operands lie.
    x, dt, B, C = (
        each[None, tokens].to(torch.float32, copy=True) for each in (problem.x, problem.dt, problem.B, problem.C)
    )
    options = (problem.D, None if problem.z is None else problem.z[None, tokens], problem.dt_bias, initial, None, None)
    return torch_backend.forward(
        ScanProblem(x, dt, problem.A, B, C, 1, *options, problem.dt_softplus, problem.dt_limit)
    )
