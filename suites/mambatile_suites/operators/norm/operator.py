"""The norm and its gradients, as the suites see them."""

from contextlib import nullcontext
from functools import partial

from mambatile import rmsnorm_fn
from mambatile_reference.peers import inductor, mamba_serving
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.implementation import Implementation, Role, without_matmuls
from mambatile_suites.core.operator import Operator
from mambatile_suites.operators.norm.case import MIXES, NormCase, NormGradCase, drawn, make_grad_inputs, make_inputs
from mambatile_suites.operators.norm.expectation import NormExpectation
from mambatile_suites.operators.norm.grad_expectation import HARNESS, NormGradExpectation

USUAL = without_matmuls(rmsnorm_fn, mamba_serving.rmsnorm_fn)
INDUCTOR = Implementation(
    "torch.compile", "torch.compile", lambda: nullcontext(inductor.rmsnorm_fn), Role.PEER, tf32=False
)


def _cases(*names: str) -> list[NormCase]:
    return [(NormGradCase if name.startswith(NormGradCase.PREFIX) else NormCase).parse(name) for name in names]


def _coverage(kind: type[NormCase]) -> Coverage[NormCase]:
    return Coverage(
        kind=kind,
        shapes=("w1536", "w5120", "g8-w1024", "g32-w128-heads"),  # those of the grids
        factors=(("r1", "r7"), ("", "z", "zlast"), *(("", word) for word in ("bias", "weight32", "bigeps", "sliced"))),
        base="r3-z-bias",
        extras=(*MIXES, "scaled", "strided", "permuted", "cropped", "misaligned"),
        edges=("r33000-w4-fp32-z-bias", "r2-g300-w4-fp16-z-bias", "r3-g8-w1024-bf16-z-shared"),
    )


OPERATOR = Operator(
    function=rmsnorm_fn,
    case=NormCase,
    make_inputs=make_inputs,
    expect=NormExpectation,
    activations=("x", "z", "dy"),
    implementations=[*USUAL, INDUCTOR],
    triton_blocks=lambda case: case.rows * case.groups // 64,  # 64 of its blocks cost about one of the scan's
    drawn=drawn,
    # With seed 1 the interpreter plays three SMs, for which these are many rows.
    fixed=_cases(
        "norm-r2-w5120-bf16-z-sliced",
        "norm-r9-w2560-bf16-scaled-s1",
        "norm-r2-w2560-bf16-z",
        "norm-r5-g4-w1024-fp16-zlast-bias-scaled-s1",
        "norm-r19-g6-w128-bf16-heads-weight32-sliced-s1",
        "norm-r3-g3-w77-fp32-z-bias-shared-scaled-strided-misaligned",
        "norm-r2-w16500-fp16-zlast-bias",
    ),
    coverage=_coverage(NormCase),
    large=_cases("norm-r4099-w5120-bf16-z-scaled-sliced", "norm-r4099-g8-w128-bf16-heads-scaled-sliced"),
    features={"several groups": lambda case: case.groups > 1, "a partial tile": lambda case: case.width % 16 > 0},
    grids={
        "norm": [
            *(f"norm-r{rows}-w5120-bf16-z" for rows in (1, 16, 256, 2048, 16384)),  # Mamba-2 2.7B
            *(f"norm-r{rows}-g8-w1024-bf16-z" for rows in (16, 16384)),  # Nemotron-H
            *(f"norm-r{rows}-w2560-bf16" for rows in (16, 32768)),  # before each layer
            *(f"norm-r{rows}-g32-w128-bf16-heads" for rows in (16, 16384)),  # queries and keys
        ],
        "norm-smoke": [f"norm-r{rows}-w1024-fp32-z" for rows in (64, 256)],
    },
    default_grids=("norm", "norm-smoke"),
    compiled=dict.fromkeys(
        [
            "norm-r1-w5120-bf16-z",
            "norm-r16384-w5120-bf16-z",
            "norm-r16384-g32-w128-bf16-heads",
            "norm-r64-w20000-fp32-zlast-bias",
        ],
        ("cutile",),
    ),
).with_gradients(
    HARNESS,
    case=NormGradCase,
    make_inputs=make_grad_inputs,
    expect=NormGradExpectation,
    implementations=USUAL,
    drawn=partial(drawn, NormGradCase),
    # With seed 1 the interpreter plays three SMs, whose few blocks may take several turns.
    fixed=_cases(
        "normgrad-r5-w5120-bf16-z-sliced-s1",
        "normgrad-r9-w1536-bf16-scaled-s1",
        "normgrad-r5-g4-w1024-fp16-zlast-bias-scaled-s1",
        "normgrad-r19-g6-w128-bf16-heads-weight32-sliced-s1",
        "normgrad-r3-g3-w77-fp32-z-bias-shared-scaled-strided-misaligned",
        "normgrad-r37-g5-w24-fp32-zlast-permuted-s1",
        "normgrad-r9-g2-w8200-fp32-zlast-bias",
    ),
    coverage=_coverage(NormGradCase),
    large=_cases(
        "normgrad-r4099-w5120-bf16-z-weight32-scaled-sliced", "normgrad-r4099-g8-w128-bf16-heads-scaled-sliced"
    ),
    grids={
        "normgrad": [
            "normgrad-r16384-w1536-bf16-z",  # Mamba-2 130M
            "normgrad-r16384-w5120-bf16-z",  # Mamba-2 2.7B
            "normgrad-r16384-g8-w1024-bf16-z",  # Nemotron-H
            "normgrad-r16384-g32-w128-bf16-heads",  # queries and keys
        ],
        "normgrad-smoke": [f"normgrad-r{rows}-w1024-fp32-z" for rows in (64, 256)],
    },
    default_grids=("normgrad", "normgrad-smoke"),
    compiled=dict.fromkeys(["normgrad-r16384-w5120-bf16-z"], ("cutile",)),
)
