"""The two ways to run a model. On a GPU, mamba_ssm's side is its own fused function with causal-conv1d."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

import mambatile
import mambatile_reference
from mambatile_reference.peers import MAMBA_SSM, mamba, mamba_serving, triton_interpreter
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.measure import running
from mambatile_suites.core.implementation import OURS, on_backend
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.throughput import peers_entry

Side = Callable[[Any, Case], AbstractContextManager[object]]


@contextmanager
def on_ours(model: Any, case: Case) -> Iterator[None]:
    place = mambatile_reference.interpret() if model.device.type == "cpu" else nullcontext()
    with place, on_backend("auto"), mambatile.patch_transformers(model):
        yield


@contextmanager
def on_mamba_ssm(model: Any, case: Case) -> Iterator[None]:
    """On a GPU a stored tuning record chooses its tiles, or else its own autotuners do."""
    place = mamba.untuned() if triton_interpreter.is_needed() else running(tuned(case, model.device), model.device)
    with place, mambatile.patch_transformers(model, mamba_serving.operators()):
        yield


def tuned(case: Case, device: torch.device) -> Entry:
    """Return mamba_ssm's entry for a layer's scan, which runs under bfloat16 autocast."""
    return peers_entry(GradCase.parse(f"{GradCase.PREFIX}-{case.but(dtype='bf16').name}"), device)


SIDES: dict[str, Side] = {OURS: on_ours, MAMBA_SSM.name: on_mamba_ssm}
