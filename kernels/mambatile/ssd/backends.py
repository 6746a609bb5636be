"""The scan's backends, and its registered operator."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from mambatile.runtime.backends import TORCH, Backend, cutile_obstacle, on_cute
from mambatile.runtime.dispatch import Dispatcher
from mambatile.runtime.registration import Derivative
from mambatile.ssd import torch_backend
from mambatile.ssd.problem import Result, ScanProblem

ARGUMENTS = (  # the fields of ScanProblem
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, int chunk_size, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "Tensor? initial_states, Tensor? seq_idx, Tensor? cu_seqlens, bool dt_softplus, float[] dt_limit"
)
NAMES = [each.name for each in fields(ScanProblem)]
Three = tuple[Tensor, Tensor, Tensor]


def _forward(name: str, problem: ScanProblem) -> Result:
    return _cutile()(problem, name)


@cache
def _cutile() -> Callable[[ScanProblem, str], Result]:
    from mambatile.ssd import cutile  # cuTile has no wheel for some platforms

    return cutile.forward


@cache
def _cute() -> Any:
    from mambatile.ssd.cute import backend  # likewise

    return backend


@cache
def _backward_pass() -> Callable[..., list[Tensor]]:
    from mambatile.ssd.backward.passes import gradients  # likewise

    return gradients


def _three(problem: ScanProblem, result: Result) -> Three:
    """An operator always has the same results, so without cu_seqlens it returns the states of no sequences."""
    out, final, varlen = result
    return out.contiguous(), final, out.new_empty((0, *final.shape[1:])) if varlen is None else varlen


def _fake(*arguments: Any) -> Three:
    *before, cu_seqlens, dt_softplus, dt_limit = arguments
    checked: list[Any] = [*before, None, dt_softplus, dt_limit]  # the check of cu_seqlens would read its values
    problem = ScanProblem(*checked)
    x, (batch, _, heads, _, headdim, dstate, *_) = problem.x, problem.shape
    sequences = 0 if cu_seqlens is None else cu_seqlens.numel() - 1
    final = x.new_empty((batch, heads, headdim, dstate), dtype=torch.float32)
    return x.new_empty(x.shape), final, x.new_empty((sequences, heads, headdim, dstate))


def _backward(problem: ScanProblem, result_gradients: Sequence[Tensor | None], wanted: Sequence[int]) -> list[Tensor]:
    dout, dfinal, dvarlen = result_gradients
    names = [NAMES[position] for position in wanted]
    if dvarlen is None or not dvarlen.numel():
        return _backward_pass()(problem, dout, dfinal, names)
    from mambatile.ssd.backward.sequence_ends import with_sequence_ends

    return with_sequence_ends(problem, dout, dfinal, dvarlen, names)


def _on_cutile(name: str) -> Backend[ScanProblem]:
    return Backend(name, partial(_forward, name), _backward, cutile_obstacle)


# `torch` accepts every call, so `auto` never gets to the two after it.
BACKENDS = [
    on_cute(_cute, _backward, lambda problem: _cute().prepare(problem)),
    _on_cutile("cutile"),
    Backend(TORCH, torch_backend.forward),
    *map(_on_cutile, ("three-kernel", "fused")),
]
dispatch = Dispatcher(
    "mamba_chunk_scan_combined", ARGUMENTS, ScanProblem, BACKENDS, _fake, Derivative(results=3), _three
)
