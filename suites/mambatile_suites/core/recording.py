"""The launches of one of our backends on a case, recorded on meta tensors. That needs no GPU and compiles nothing."""

from contextlib import suppress
from functools import cache

import torch

import mambatile
from mambatile.runtime.cute.kernels import CuteKernel
from mambatile.runtime.launch import Gpu, Launch, StandIn, standing_in
from mambatile.runtime.tuning.choice import policies_only
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import has_hopper_kernel
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.registry import operator_of


@cache
def meta_inputs(case: NamedCase) -> Inputs:
    """Return a case's inputs with their sizes and strides, and no memory."""
    return operator_of(case).make_inputs(case, torch.device("meta"))


def record(case: NamedCase, backend: str, gpu: Gpu, launches: list[Launch]) -> None:
    """Append them, under the built-in policy."""
    operator = operator_of(case)
    with policies_only(), standing_in(StandIn("meta", gpu, launches.append)), mambatile.backend(backend):
        operator.call(operator.function, meta_inputs(case))


def runs_on_cute(case: NamedCase, gpu: Gpu) -> bool:
    """Return whether `auto` takes a Hopper kernel for a case on this machine."""
    return has_hopper_kernel() and bool(cute_kernels(case, gpu))


def has_fused_backward(case: NamedCase, gpu: Gpu) -> bool:
    return has_hopper_kernel() and any(each.name == "hopper_gradients" for each in cute_kernels(case, gpu))


@cache
def cute_kernels(case: NamedCase, gpu: Gpu) -> list[CuteKernel]:
    """Return those that `auto` launches for a case where CuTe DSL can run."""
    launches: list[Launch] = []
    with suppress(Exception):  # the check itself meets this again, and reports it
        record(case, "auto", gpu, launches)
    return [each.kernel for each in launches if isinstance(each.kernel, CuteKernel)]
