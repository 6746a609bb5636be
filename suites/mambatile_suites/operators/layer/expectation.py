"""What the layer should return, and its gradients: the float64 reference, within the bounds of its sensitivity."""

from collections import namedtuple
from functools import partial
from typing import Any

import torch

from mambatile_reference.layer import layer
from mambatile_suites.core.gradients import Harness
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.sensitivity import Results, SensitivityExpectation
from mambatile_suites.operators.layer.case import LayerGradCase

HARNESS: Harness[Any] = Harness(namedtuple("Gradients", [*LayerGradCase.DIFFERENTIABLE, "results"]), ("dout", "dfinal"))


def _named(result: Any) -> Results:
    found = result if isinstance(result, tuple | list) else [result]
    return dict(zip(("The output", "The final state", "A third result"), found, strict=False))


def _named_gradients(gradients: Any) -> Results:
    *found, results = gradients
    pairs = zip(HARNESS.gradients._fields, found, strict=False)
    named = {f"The gradient of {name}": each for name, each in pairs if each is not None}
    return named | {f"{name}, while inputs require grad,": each for name, each in _named(results).items()}


@torch.no_grad()
def _results(inputs: Inputs) -> Results:
    return _named(layer(**inputs))


def _gradients(inputs: Inputs) -> Results:
    return _named_gradients(HARNESS.differentiate(layer, inputs))


expect = partial(SensitivityExpectation, _results, _named, 1.0, in_stages=True)
expect_gradients = partial(SensitivityExpectation, _gradients, _named_gradients, 1.0, in_stages=True)
