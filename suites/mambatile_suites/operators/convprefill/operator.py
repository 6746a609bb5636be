"""The convolution's prefill, as the suites see it."""

from mambatile import causal_conv1d_varlen
from mambatile_reference import serving
from mambatile_reference.peers import SGLANG, VLLM
from mambatile_suites.core.case import cases_of, names_of
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.engines import of_engine
from mambatile_suites.core.implementation import on_both_backends
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.pools import padding_is_zero
from mambatile_suites.core.supports import supports
from mambatile_suites.operators.convprefill.case import ConvPrefillCase, drawn, make_inputs
from mambatile_suites.operators.convprefill.expectation import PooledExpectation
from mambatile_suites.operators.prefill import requests

MODEL = "last-bias-silu-indexed-sliced"
ENGINES = supports(
    without=["stateless", "checkpoints", "empty", "out", "graph", "long", "strided", "mixed_dtypes"],
    dim=range(2, 2**20),
    width=[2, 3, 4],
)


def _expect(inputs: Inputs) -> PooledExpectation:
    end = int(inputs["cu_seqlens"][-1])
    return PooledExpectation(serving.conv_prefill, ("states",), lambda y: y[:end].T[None], inputs)


OPERATOR = Operator(
    function=causal_conv1d_varlen,
    case=ConvPrefillCase,
    extends="conv",
    make_inputs=make_inputs,
    expect=_expect,
    traits=requests.TRAITS,
    conventions=[padding_is_zero(requests.padding_of)],
    writes=requests.WRITTEN,
    activations=("x",),
    call=requests.call,
    floor_bytes=requests.floor_bytes,
    implementations=[
        *on_both_backends(causal_conv1d_varlen),
        # Its grid function changes the kernel's arguments, which Triton's interpreter cannot follow.
        of_engine(VLLM.name, "convprefill", ENGINES, tf32=False, needs_gpu=True),
        of_engine(SGLANG.name, "convprefill", ENGINES, tf32=False),
    ],
    drawn=drawn,
    fixed=cases_of(
        ConvPrefillCase,
        f"r3-l40-d528-bf16-{MODEL}-fresh",
        "r9-l24-d20-fp16-silu-long-stateless-fresh-checkpoints-padded-empty-out-int64",
        "r4-l90-d9-w2-fp32-bias-checkpoints-padded-mixstate-strided-misaligned",
    ),
    coverage=Coverage(
        kind=ConvPrefillCase,
        shapes=("d1792", "d24-w3", "d16-w2"),
        factors=(
            ("r1-l9", "r3-l12-indexed", "r6-l12-stateless-empty"),
            *(("", word) for word in ("last", "bias", "silu", "weight32", "fresh", "checkpoints", "padded", "out")),
        ),
        base="r3-l12-bias-silu-indexed-fresh-checkpoints-out",
        extras=("long", "int64", "sliced", "strided", "cropped", "misaligned", *ConvPrefillCase.MIXES),
        edges=("r600-l900-d2-fp32-silu-stateless-empty-padded",),
    ),
    large=cases_of(ConvPrefillCase, f"r33-l4100-d10240-bf16-{MODEL}-fresh-checkpoints-padded-empty-graph"),
    features={"a request shorter than the filter": lambda case: case.length < case.requests * case.width},
    grids={
        "convprefill": names_of(
            ConvPrefillCase, *(f"r{r}-l{length}-d10240-bf16-{MODEL}" for r, length in requests.MIXES)
        ),
        "convprefill-smoke": names_of(ConvPrefillCase, *(f"r{count}-l256-d256-fp32-bias-silu" for count in (1, 4))),
    },
    default_grids=("convprefill", "convprefill-smoke"),
    compiled=dict.fromkeys(names_of(ConvPrefillCase, f"r8-l8192-d10240-bf16-{MODEL}-checkpoints"), ("cutile",)),
)
