"""The convolution and its gradients, as the suites see them."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from mambatile import causal_conv1d_fn
from mambatile_reference.peers import CAUSAL_CONV1D, causal_conv1d
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.implementation import Function, Implementation, KnownFault, Role, on_both_backends
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.isolation import ISOLATION, by_seq_idx
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.supports import Supports, supports
from mambatile_suites.operators.conv import case as cases
from mambatile_suites.operators.conv.case import FINALS, PACKINGS, ConvCase, ConvGradCase
from mambatile_suites.operators.conv.expectation import ConvExpectation
from mambatile_suites.operators.conv.grad_expectation import HARNESS, ConvGradExpectation

MODEL = "bias-silu"
GRID = [
    *(f"b{batch}-l{length}-d5376-bf16-{MODEL}-sliced" for batch, length in ((1, 128), (1, 2048), (4, 4096))),  # 2.7B
    f"b8-l2048-d1792-bf16-{MODEL}-sliced",  # Mamba-2 130M
    *(f"b4-l4096-d10240-bf16-{MODEL}-sliced{words}" for words in ("", "-packed")),  # Nemotron-H
    f"b2-l2048-d5376-fp16-{MODEL}-init-final",
    f"b2-l4096-d2048-w2-fp32-{MODEL}",
    *(f"b{batch}-l{length}-d4096-bf16-first-{MODEL}" for batch, length in ((1, 512), (4, 4096))),  # Mamba-1
    "b4-l2048-d2048-w3-fp32-first",
]
THROUGH_PADDING = KnownFault(
    CAUSAL_CONV1D.name,
    CAUSAL_CONV1D.version,
    "gradients flow through padding",
    "convgrad-b1-l2-d8-w2-bf16-padded",
    lambda case: "padded" in case.options,
    r"The gradient of \w+ is wrong",
    needs_gpu=True,
)


def implementations(function: Function, declared: Supports, *faults: KnownFault) -> list[Implementation]:
    """Return ours, and causal-conv1d's function of the same name."""
    peer = Implementation(
        CAUSAL_CONV1D.name,
        "CUDA",
        lambda: nullcontext(causal_conv1d.original(function.__name__)),
        Role.PEER,
        needs_gpu=True,
        supports=declared,
        tf32=False,
        known_faults=faults,
    )
    return [*on_both_backends(function), peer]


def _takes(case: ConvCase) -> bool:
    """causal-conv1d has these arguments only for channel-last rows. A row of one token counts as the other layout."""
    is_first = "first" in case.options or case.length == 1
    return not is_first or case.options.isdisjoint({*PACKINGS, *FINALS, "init"})


def _peer_supports(deterministic: bool) -> Supports:
    without = ["mixed_dtypes", "strided", "cropped", "misaligned"]
    return supports(without=without, where=_takes, deterministic=deterministic, dim=range(8, 2**20, 8), width=[2, 3, 4])


def _with_buffer(function: Function, inputs: Inputs) -> tuple[Any, ...]:
    return function(**inputs), *([inputs["final_states_out"]] if "final_states_out" in inputs else [])


def _particulars(kind: type[ConvCase], timed: Sequence[str]) -> dict[str, Any]:
    """Return the fields that each mode has its own cases for."""

    def named(*names: str) -> list[ConvCase]:
        return [kind.parse(f"{kind.PREFIX}-{name}") for name in names]

    grids = {kind.PREFIX: timed, f"{kind.PREFIX}-smoke": [f"b1-l{length}-d256-fp32-{MODEL}" for length in (64, 256)]}
    return {
        "case": kind,
        "drawn": partial(cases.drawn, kind),
        # With seed 1 the interpreter plays three SMs, whose blocks take several laps.
        "fixed": named(
            f"b2-l37-d528-bf16-{MODEL}-sliced",
            f"b2-l403-d16-bf16-{MODEL}-padded-init-weight32-s1",
            f"b3-l2-d40-fp16-{MODEL}-init-finalout",
            "b2-l19-d13-w2-fp32-init-final-strided-misaligned",
            f"b2-l4200-d5-bf16-first-{MODEL}-s1",
            "b2-l45-d9-w3-fp32-first-silu-packed-init-cropped",
        ),
        "coverage": Coverage(
            kind=kind,
            shapes=("d1792", "d24-w3", "d16-w2"),
            factors=(
                ("b1-l16", "b2-l11"),
                ("", *PACKINGS, *FINALS),
                *(("", word) for word in ("bias", "silu", "init", "weight32", "sliced")),
            ),
            base=f"b2-l9-{MODEL}-init",
            extras=(
                *(
                    f"{view}-{words}"
                    for view in ("strided", "cropped", "misaligned")
                    for words in ("packed", "finalout")
                ),
                *("mixweight", "mixbias", "mixinit", "mixseq-packed", "mixout-finalout"),
            ),
            edges=(
                f"b70-l3-d8-fp32-{MODEL}-init-final",
                f"b1-l1100-d8-fp16-{MODEL}-packed",
                *(
                    f"b2-l{length}-d8-{dtype}-first-{MODEL}"
                    for length, dtype in ((2048, "bf16"), (1031, "fp16"), (1, "fp32"))
                ),
                f"b1-l1100-d8-w3-fp32-first-{MODEL}-padded-init-sliced",
                f"b1-l21-d8-w2-fp16-first-{MODEL}-init-finalout",
            ),
        ),
        "large": named(f"b2-l8195-d5376-bf16-{MODEL}-padded-sliced", f"b2-l16392-d2056-bf16-first-{MODEL}"),
        "grids": {name: [case.name for case in named(*each)] for name, each in grids.items()},
        "default_grids": tuple(grids),
        "compiled": {case.name: ("cutile",) for case in named(GRID[2], GRID[5], GRID[9])},
    }


OPERATOR = Operator(
    function=causal_conv1d_fn,
    make_inputs=cases.make_inputs,
    expect=ConvExpectation,
    call=_with_buffer,
    writes=("final_states_out",),
    activations=("x", "dy"),
    implementations=implementations(causal_conv1d_fn, _peer_supports(deterministic=True)),
    features={"a row shorter than the filter": lambda case: case.length < case.width},
    traits={ISOLATION: by_seq_idx({"x": 2}, lambda result: result[:1], 2)},
    **_particulars(ConvCase, GRID),
).with_gradients(
    HARNESS,
    make_inputs=cases.make_grad_inputs,
    expect=ConvGradExpectation,
    implementations=implementations(causal_conv1d_fn, _peer_supports(deterministic=False), THROUGH_PADDING),
    traits={ISOLATION: by_seq_idx({"x": 2, "dy": 2}, lambda found: found[:1], 2)},
    **_particulars(ConvGradCase, GRID),
)
