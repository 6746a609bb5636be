"""The engines' decode step, as the suites see it."""

from functools import partial
from typing import Any

from torch import Tensor

from mambatile import selective_state_update
from mambatile_reference.peers import SGLANG, VLLM
from mambatile_suites.core.case import cases_of, names_of
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.engines import of_engine
from mambatile_suites.core.implementation import on_both_backends
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.pools import STATES, padding_is_zero, returning
from mambatile_suites.core.supports import supports
from mambatile_suites.operators.decode import drafts
from mambatile_suites.operators.decode.case import DecodeCase, drawn, make_inputs
from mambatile_suites.operators.decode.expectation import DecodeExpectation

MODEL = "D-bias-softplus-out-sliced"
WRITTEN = ("state", "draft_states", "out")


def speculative_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    state_batch_indices: Tensor,
    **options: Any,
) -> Tensor:
    """`selective_state_update` under a name of its own, so that a function with that one's name is the plain step."""
    return selective_state_update(state, x, dt, A, B, C, state_batch_indices=state_batch_indices, **options)


def _sglang_takes(case: DecodeCase) -> bool:
    """It reads a parent's state back from its buffer, so a tree needs one, and 16 bits round it at each branch."""
    return "tree" not in case.options or (case.options.isdisjoint(STATES) and bool(case.options & {"blocks", "buffer"}))


SGLANG_SUPPORTS = supports(without=["ragged", "moved", "each", "strided", "cropped"], where=_sglang_takes)
OPERATOR = Operator(
    function=speculative_state_update,
    case=DecodeCase,
    extends="step",
    make_inputs=make_inputs,
    expect=DecodeExpectation,
    conventions=[padding_is_zero(partial(drafts.padding_of, "state_batch_indices"))],
    writes=WRITTEN,
    activations=("x", "B", "C"),
    call=returning(*WRITTEN),
    floor_bytes=partial(drafts.floor_bytes, "state"),
    implementations=[
        *on_both_backends(speculative_state_update),
        of_engine(VLLM.name, "decode", supports(without=["tree", "buffer", "strided"]), tf32=False),
        of_engine(SGLANG.name, "decode", SGLANG_SUPPORTS, tf32=False),
    ],
    drawn=drawn,
    fixed=cases_of(
        DecodeCase,
        f"b3-h2-n128-bf16-{MODEL}-padding-slot0",
        f"b4-t4-h2-p16-n128-bf16-{MODEL}-ragged-each-padding-slot0",
        "b3-t6-h4-g2-p20-n24-fp16-statefp16-Dp-z-tree-buffer-padding-int64-cropped-misaligned-s1",
        "b4-t10-h1-p12-n16-fp32-z-bias-untied-ragged-moved-strided",
    ),
    coverage=Coverage(
        kind=DecodeCase,
        shapes=("p64-n128", "p64-n64", "p80-n128"),
        factors=(
            ("b1", "b2-t3", "b3-t2-ragged-padding"),
            ("h1", "h2-g2"),
            ("", *drafts.KEEPING),
            ("", "statebf16"),
            ("", "D", "Dp"),
            *(("", word) for word in ("z", "bias-softplus", "tree", "slot0", "out", "sliced")),
        ),
        base="b2-t2-h1-D-z-bias-softplus-each",
        extras=("statefp16", "untied", "int64", "strided", "cropped", "misaligned", *DecodeCase.MIXES),
        edges=(
            "b300-t2-h1-p2-n2-fp32-D-blocks-padding",
            "b1-t33-h1-p4-n4-bf16-tree-buffer",
            "b3-t2-h1-p4-n4-fp32-ragged-moved-out-int64-strided-misaligned",
        ),
    ),
    large=cases_of(DecodeCase, f"b16-t4-h128-g8-n128-bf16-{MODEL}-ragged-each-padding-slot0"),
    features={
        "several groups": lambda case: case.groups > 1,
        "more tokens than are unrolled": lambda case: case.tokens > 8,
    },
    grids={
        "decode": names_of(
            DecodeCase,
            *(f"b{b}-{kind}h128-g8-n128-bf16-{MODEL}" for b in drafts.BATCHES for kind in ("", "t4-blocks-")),
            *(f"b{b}-{kind}h16-n128-bf16-{MODEL}" for b in (1, 16, 256) for kind in ("", "t4-blocks-")),
        ),
        "decode-smoke": names_of(DecodeCase, *(f"b{batch}-t2-h8-n64-fp32-D-each" for batch in (1, 8))),
    },
    default_grids=("decode", "decode-smoke"),
    compiled=dict.fromkeys(names_of(DecodeCase, f"b64-t4-h128-g8-n128-bf16-{MODEL}-ragged-each-slot0"), ("cutile",)),
)
