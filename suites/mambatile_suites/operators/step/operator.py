"""The decode step, as the suites see it."""

from mambatile import selective_state_update
from mambatile_reference.peers import mamba_serving
from mambatile_suites.core.case import cases_of
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.implementation import without_matmuls
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.pools import negative, padding_is_zero, returning
from mambatile_suites.core.supports import supports
from mambatile_suites.operators.step.case import MIXES, StepCase, drawn, make_inputs
from mambatile_suites.operators.step.expectation import StepExpectation

MODEL = "D-bias-softplus"
# It ignores the stride of its indices. That is no known fault, because its writes can crash any later case.
OF_MAMBA_SSM = supports(where=lambda case: "strided" not in case.options or not case.options & {"indexed", "pool"})
OPERATOR = Operator(
    function=selective_state_update,
    case=StepCase,
    make_inputs=make_inputs,
    expect=StepExpectation,
    conventions=[padding_is_zero(negative("state_batch_indices"))],
    writes=("state",),
    activations=("x", "B", "C"),
    call=returning("state"),
    implementations=without_matmuls(
        selective_state_update, mamba_serving.selective_state_update, supports=OF_MAMBA_SSM
    ),
    triton_blocks=lambda case: case.batch * case.heads,
    drawn=drawn,
    fixed=cases_of(
        StepCase,
        "step-b2-h2-n128-bf16-D-bias-softplus-narrow-sliced",
        "step-b3-h4-g2-p32-n128-bf16-statebf16-D-z-bias-softplus-pool-s1",
        "step-b4-h3-p20-n48-fp16-statefp16-Dp-z-pool-int64-cropped-misaligned-s1",
        "step-b2-h1-p200-n16-fp32-Dp-z-bias-softplus-untied-indexed-permuted",
        "step-b2-h2-p8-n8-fp32-strided",
    ),
    coverage=Coverage(
        kind=StepCase,
        shapes=("p64-n128", "p64-n64", "p128-n256", "p80-n128"),
        factors=(
            ("b1", "b2-indexed", "b3-pool"),
            ("h2", "h4-g2"),
            ("", "statebf16", "statefp16"),
            ("", "D", "Dp"),
            *(("", option) for option in ("z", "bias", "softplus", "narrow", "sliced")),
        ),
        base=f"b2-h2-{MODEL}-z-indexed",
        extras=(*MIXES, "untied", "int64", "strided", "permuted", "cropped", "misaligned"),
        edges=(
            f"b300-h1-p2-n2-fp32-{MODEL}-z-pool",
            f"b1-h300-p2-n2-fp16-{MODEL}-z",
            f"b1-h272-g136-p2-n2-bf16-{MODEL}-z",
            f"b1-h1-p300-n300-fp32-{MODEL}-z",
            f"b1-h128-g8-n128-bf16-{MODEL}-z",
        ),
    ),
    large=cases_of(
        StepCase, f"step-b64-h80-n128-bf16-{MODEL}-pool", "step-b32-h32-g2-p128-n256-bf16-statebf16-D-z-bias-softplus"
    ),
    features={"several groups": lambda case: case.groups > 1, "a partial tile": lambda case: case.dstate % 16 > 0},
    grids={
        "step": [
            *(f"step-b{2**power}-h80-n128-bf16-{MODEL}" for power in range(9)),
            *(f"step-b{batch}-h80-n128-bf16-statebf16-{MODEL}" for batch in (1, 16, 256)),
            *(f"step-b{batch}-h128-g8-n128-bf16-{MODEL}-indexed" for batch in (1, 64)),
        ],
        "step-smoke": [f"step-b{batch}-h8-n64-fp32-{MODEL}" for batch in (1, 8)],
    },
    default_grids=("step", "step-smoke"),
    compiled=dict.fromkeys(
        [f"step-b1-h80-n128-bf16-{MODEL}", f"step-b256-h80-n128-bf16-statebf16-{MODEL}-indexed"], ("cutile",)
    ),
)
