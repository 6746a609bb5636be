"""The launches of one of our backends on a case, recorded on meta tensors. That needs no GPU and compiles nothing."""

from functools import cache

import torch

import mambatile
from mambatile.runtime.launch import Gpu, Launch, StandIn, standing_in
from mambatile.runtime.tuning.choice import policies_only
from mambatile_suites.core.case import NamedCase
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
