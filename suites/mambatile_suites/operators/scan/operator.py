"""The scan and its gradients, as the suites see them."""

import math

from mambatile_suites.core.isolation import ISOLATION, by_seq_idx, first_of
from mambatile_suites.core.operator import Operator, Tuning
from mambatile_suites.operators.scan import (
    coverage,
    fixed,
    grad_fixed,
    grad_inputs,
    grad_properties,
    grids,
    inputs,
    properties,
    strategies,
)
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import Expectation
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.grad_expectation import GradientExpectation
from mambatile_suites.operators.scan.implementations import FUNCTION, implementations

INTERPRETED_CHUNK = 128  # Triton's interpreter pays by the chunk, and the result does not depend on its size
TOKEN_AXES = dict.fromkeys(("x", "dt", "B", "C", "z", "dout"), 1)

OPERATOR = Operator(
    function=FUNCTION,
    case=Case,
    make_inputs=inputs.make_inputs,
    expect=Expectation,
    fixed=fixed.FIXED,
    coverage=coverage.SCAN,
    drawn=strategies.cases,
    large=fixed.LARGE,
    implementations=implementations(gradients=False),
    grids=grids.GRIDS,
    default_grids=("quick", "smoke"),
    compiled=grids.COMPILED,
    tuning=Tuning(inputs.shape_of, lambda case, shape: case.but(batch=shape.batch, length=shape.length)),
    features=fixed.FEATURES,
    properties=properties.PROPERTIES,
    traits={ISOLATION: by_seq_idx(TOKEN_AXES, lambda result: [first_of(result)], 1)},
    activations=("x", "B", "C", "z", "dout"),
    has_every_property=lambda case: "packed" in case.options,
    triton_blocks=lambda case: case.batch * case.heads * math.ceil(case.length / INTERPRETED_CHUNK),
    for_tritons_interpreter=lambda given: given | {"chunk_size": max(INTERPRETED_CHUNK, given["chunk_size"])},
).with_gradients(
    grad_inputs.HARNESS,
    case=GradCase,
    make_inputs=grad_inputs.make_inputs,
    expect=GradientExpectation,
    fixed=grad_fixed.FIXED,
    coverage=coverage.GRADIENTS,
    drawn=strategies.grad_cases,
    large=grad_fixed.LARGE,
    implementations=implementations(gradients=True),
    grids={
        "grad": [f"grad-{name}" for name in grids.GRADIENT_GRID],
        "grad-dtypes": [f"grad-{name}" for name in grids.GRADIENT_DTYPES],
        "grad-smoke": [f"grad-{name}" for name in grids.GRIDS["smoke"]],
    },
    default_grids=("grad", "grad-smoke"),
    compiled=grids.COMPILED_GRADIENTS,
    features=grad_fixed.FEATURES,
    properties=grad_properties.PROPERTIES,
    traits={ISOLATION: by_seq_idx(TOKEN_AXES, grad_properties.per_token, 1)},
)
