"""The layer part by part, with autograd between the parts: its `torch` backend, and what runs on others' operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from mambatile.conv1d.api import causal_conv1d_fn, causal_conv1d_update
from mambatile.mixer.problem import MixerProblem, Parts

Function = Callable[..., Any]


class Operators(NamedTuple):
    """Functions with the signatures of mamba_ssm and of causal-conv1d."""

    scan: Function
    step: Function
    norm: Function
    conv: Function = causal_conv1d_fn
    conv_update: Function = causal_conv1d_update
    layer: Function | None = None  # its own `mamba_split_conv1d_scan_combined`; without one, that is made of the others


def forward(problem: MixerProblem, operators: Operators, wants_states: bool) -> tuple[Tensor, Any, Tensor]:
    """Return the output, the final states if they are wanted, and the scan's output."""
    parts, weight, activation = (
        problem.parts_of(problem.zxbcdt),
        problem.rmsnorm_weight,
        "silu" if problem.silu else None,
    )
    xBC = operators.conv(
        parts.xBC.mT, problem.conv1d_weight, problem.conv1d_bias, seq_idx=problem.seq_idx, activation=activation
    )
    x, B, C = problem.operands_in(xBC.mT)
    scanned = operators.scan(
        x,
        parts.dt,
        problem.A,
        B,
        C,
        chunk_size=problem.chunk_size,
        D=problem.D,
        z=problem.by_head(parts.z) if weight is None else None,
        dt_bias=problem.dt_bias,
        initial_states=problem.initial_states,
        seq_idx=problem.seq_idx,
        dt_softplus=True,
        dt_limit=problem.dt_limit,
        return_final_states=wants_states,
    )
    y, states = scanned if wants_states else (scanned, None)
    out = y = y.flatten(2)
    if weight is not None:
        width = problem.layout.dim // problem.ngroups
        out = operators.norm(y, weight, None, parts.z, problem.rmsnorm_eps, width, problem.norm_before_gate)
    return projected(problem, with_mlp(parts, out)), states, y


def with_mlp(parts: Parts, normed: Tensor) -> Tensor:
    if not parts.z0.shape[2]:
        return normed
    return torch.cat([(silu(parts.z0.float()) * parts.x0).to(normed.dtype), normed], 2)


def projected(problem: MixerProblem, hidden: Tensor) -> Tensor:
    weight = problem.outproj_weight
    return hidden if weight is None else linear(hidden.to(weight.dtype), weight, problem.outproj_bias)
