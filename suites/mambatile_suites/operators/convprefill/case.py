"""The cases of the convolution's prefill, and their inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from hypothesis import strategies as st

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, described_mixes
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.operator import option_sets
from mambatile_suites.operators.conv.case import LAYOUTS, filter_of
from mambatile_suites.operators.convstep.case import ConvStepCase
from mambatile_suites.operators.prefill import requests
from mambatile_suites.operators.prefill.requests import RequestsCase

MIXES: dict[str, tuple[str, ...]] = {"mixstate": ("states",), "mixweight": ("weight",), "mixbias": ("bias",)}


@dataclass(frozen=True, kw_only=True)
class ConvPrefillCase(RequestsCase):
    PREFIX = "convprefill"
    SIZES: ClassVar = {"r": "requests", "l": "length", "d": "dim", "w": "width"}
    OPTIONS: ClassVar = {
        **{word: ConvStepCase.OPTIONS[word] for word in ("last", "bias", "silu", "weight32")},
        "long": "a slot holds two tokens more than the filter needs",
        **requests.OPTIONS,
        **described_mixes(MIXES),
        **{word: ConvStepCase.OPTIONS[word] for word in (*LAYOUTS, "misaligned")},
    }
    EXCLUSIVE = (requests.INDEXED, LAYOUTS, tuple(MIXES))
    ARGUMENTS: ClassVar = {"activation": ("silu",), "out": ("out",), **requests.ARGUMENTS}
    MIXES = MIXES
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned")}
    EXAMPLE = "convprefill-r8-l8192-d10240-bf16-last-bias-silu-indexed"

    dim: int
    width: int = 4

    def with_other_scalars(self) -> Iterator[Self]:
        yield self.toggled("silu")


def make_inputs(case: Any, device: torch.device) -> Inputs:
    options, dtype = case.options, getattr(torch, DTYPES[case.dtype])
    draws, kept = Draws(case.seed, device, case.length * case.dim), case.width - 1 + 2 * ("long" in options)
    x = placed("x", draws.normal("x", case.length, case.dim), case, device, dtype)
    if "sliced" in options:
        x = views.slices([x], "misaligned" in options, 2 * case.dim + 16, leading=1)[0]
    inputs = {"x": x, "bias": None} | filter_of(case, draws, device)
    if "last" not in options:
        return requests.with_requests(inputs, case, (case.dim, kept), dtype)
    inputs = requests.with_requests(inputs, case, (kept, case.dim), dtype)
    return inputs | {"states": inputs["states"].mT}


@st.composite
def drawn(draw: st.DrawFn) -> ConvPrefillCase:
    length = draw(st.integers(4, 30) | st.integers(4, 150))
    return ConvPrefillCase(
        requests=min(draw(st.integers(1, 9)), length // 2),
        length=length,
        dim=draw(st.integers(1, 40) | st.sampled_from([256, 300])),
        width=draw(st.sampled_from([4, 4, 3, 2])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(ConvPrefillCase)) - {"graph"},
        seed=draw(st.integers(0, 99)),
    )
