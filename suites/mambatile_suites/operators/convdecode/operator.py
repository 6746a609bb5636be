"""The engines' convolution step, as the suites see it."""

from functools import partial
from typing import Any

from torch import Tensor

from mambatile import causal_conv1d_update
from mambatile_reference import serving
from mambatile_reference.peers import SGLANG, VLLM
from mambatile_suites.core.case import cases_of, names_of
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.engines import of_engine
from mambatile_suites.core.implementation import on_both_backends
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.pools import padding_is_zero, returning
from mambatile_suites.core.supports import supports
from mambatile_suites.operators.convdecode.case import ConvDecodeCase, drawn, make_inputs
from mambatile_suites.operators.convprefill.expectation import PooledExpectation
from mambatile_suites.operators.decode import drafts

MODEL = "last-bias-silu-sliced"
WRITTEN = ("conv_state", "draft_states", "out")
LACKED = [
    *drafts.KEEPING,
    "tree",
    "long",
    "strided",
]  # by both engines. SGLang's buffer comes with a change of the pool.


def speculative_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, *, conv_state_indices: Tensor, **options: Any
) -> Tensor:
    """`causal_conv1d_update` under a name of its own, so that a function with that one's name is the plain step."""
    return causal_conv1d_update(x, conv_state, weight, conv_state_indices=conv_state_indices, **options)


def _expect(inputs: Inputs) -> PooledExpectation:
    tokens = tuple(map(list, zip(*(token.at for token in serving.conv_tokens(inputs)), strict=True)))
    return PooledExpectation(
        serving.conv_decode, WRITTEN[:2], lambda y: (y.mT if y.ndim == 3 else y)[tokens].T[None], inputs
    )


def _vllm_takes(case: ConvDecodeCase) -> bool:
    """In a packed row it moves the state rightly only with num_accepted_tokens."""
    return "ragged" not in case.options or "window" in case.options


OPERATOR = Operator(
    function=speculative_conv1d_update,
    case=ConvDecodeCase,
    extends="convstep",
    make_inputs=make_inputs,
    expect=_expect,
    conventions=[padding_is_zero(partial(drafts.padding_of, "conv_state_indices"))],
    writes=WRITTEN,
    activations=("x",),
    call=returning(*WRITTEN),
    floor_bytes=partial(drafts.floor_bytes, "conv_state"),
    implementations=[
        *on_both_backends(speculative_conv1d_update),
        of_engine(VLLM.name, "convdecode", supports(without=LACKED, where=_vllm_takes, width=[2, 3, 4]), tf32=False),
        of_engine(SGLANG.name, "convdecode", supports(without=[*LACKED, "ragged", "out"], width=[2, 3, 4]), tf32=False),
    ],
    drawn=drawn,
    fixed=cases_of(
        ConvDecodeCase,
        f"b4-t4-d300-bf16-{MODEL}-ragged-window-padding-slot0-out",
        "b3-t7-d20-fp16-silu-tree-buffer-padding-int64-cropped-misaligned",
        "b4-t10-d9-w3-fp32-bias-long-ragged-each-strided",
        "b3-t9-d9-w2-fp32-window",
    ),
    coverage=Coverage(
        kind=ConvDecodeCase,
        shapes=("d1792", "d24-w3", "d16-w2"),
        factors=(
            ("b1", "b2-t3", "b3-t2-ragged-padding"),
            ("", *drafts.KEEPING, "window"),
            *(("", word) for word in ("last", "bias", "silu", "tree", "slot0", "out", "sliced")),
        ),
        base="b2-t2-bias-silu-each",
        extras=("long", "weight32", "int64", "strided", "cropped", "misaligned", *ConvDecodeCase.MIXES),
        edges=(
            "b300-t2-d2-fp32-silu-blocks-padding",
            "b1-t33-d4-bf16-tree-buffer",
            "b3-t2-d5-fp32-ragged-moved-out-int64-strided-misaligned",
        ),
        mended=lambda case: case.but(),
    ),
    large=cases_of(ConvDecodeCase, f"b64-t4-d10240-bf16-{MODEL}-ragged-window-padding-slot0"),
    features={"more tokens than are unrolled": lambda case: case.tokens > 8},
    grids={
        "convdecode": names_of(
            ConvDecodeCase, *(f"b{b}-{kind}d10240-bf16-{MODEL}" for b in (1, 16, 256) for kind in ("", "t4-window-"))
        ),
        "convdecode-smoke": names_of(ConvDecodeCase, *(f"b{batch}-t2-d256-fp32-bias-silu-window" for batch in (1, 8))),
    },
    default_grids=("convdecode", "convdecode-smoke"),
    compiled=dict.fromkeys(names_of(ConvDecodeCase, f"b64-t4-d10240-bf16-{MODEL}-ragged-window-slot0"), ("cutile",)),
)
