"""The convolution's decode step, as the suites see it."""

from mambatile import causal_conv1d_update
from mambatile_suites.core.case import cases_of, names_of
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.pools import negative, padding_is_zero, returning
from mambatile_suites.core.supports import supports
from mambatile_suites.operators.conv.operator import MODEL, implementations
from mambatile_suites.operators.convstep.case import MIXES, ConvStepCase, drawn, make_inputs
from mambatile_suites.operators.convstep.expectation import ConvStepExpectation

OPERATOR = Operator(
    function=causal_conv1d_update,
    case=ConvStepCase,
    make_inputs=make_inputs,
    expect=ConvStepExpectation,
    conventions=[padding_is_zero(negative("conv_state_indices"))],
    writes=("conv_state",),
    activations=("x",),
    call=returning("conv_state"),
    implementations=implementations(
        causal_conv1d_update, supports(without=["mixed_dtypes", "strided"], width=[2, 3, 4])
    ),
    drawn=drawn,
    fixed=cases_of(
        ConvStepCase,
        f"b2-d528-bf16-{MODEL}-sliced",
        f"b4-l3-d70-k3-fp16-last-{MODEL}-pool-weight32-s1",
        "b3-l2-d33-w3-k5-fp32-silu-ring-indexed-cropped-misaligned",
        "b2-l9-d20-w2-k12-fp32-bias-strided",
        f"b3-l11-d20-bf16-{MODEL}-ring-pool",
    ),
    coverage=Coverage(
        kind=ConvStepCase,
        shapes=("d1792", "d256-k3", "d24-w3-k8", "d16-w2-k1"),
        factors=(
            ("b1", "b2-indexed", "b3-pool"),
            ("", "tokens", "l4"),
            *(("", word) for word in ("last", "bias", "silu", "ring", "weight32", "sliced")),
        ),
        base=f"b2-{MODEL}-ring-indexed",
        extras=(*MIXES, "strided", "cropped", "misaligned"),
        edges=(f"b300-d8-fp32-{MODEL}-pool", f"b1-l40-d8-k70-fp16-{MODEL}", f"b2-l3-d8-k70-bf16-{MODEL}-ring"),
    ),
    large=cases_of(ConvStepCase, f"b515-d10240-k3-bf16-last-{MODEL}-pool-sliced"),
    features={"more tokens than the state holds": lambda case: case.length > case.state_len},
    grids={
        "convstep": names_of(
            ConvStepCase,
            *(f"b{batch}-d5376-bf16-{MODEL}-sliced" for batch in (1, 16, 64, 256)),  # Mamba-2 2.7B
            *(f"b{batch}-d10240-k3-bf16-last-{MODEL}-indexed" for batch in (1, 256)),  # Nemotron-H, in an engine
            f"b64-l4-d10240-k8-bf16-last-{MODEL}-ring",
            f"b64-d4096-fp32-tokens-{MODEL}",
        ),
        "convstep-smoke": names_of(ConvStepCase, *(f"b{batch}-d256-fp32-{MODEL}" for batch in (1, 8))),
    },
    default_grids=("convstep", "convstep-smoke"),
    compiled=dict.fromkeys(names_of(ConvStepCase, f"b256-d5376-bf16-{MODEL}-sliced"), ("cutile",)),
)
