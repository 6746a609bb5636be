"""The cases of the engines' decode step, and their inputs. The values are those of the plain step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from hypothesis import strategies as st

from mambatile_suites.core.case import DTYPES
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import option_sets
from mambatile_suites.core.pools import STATES
from mambatile_suites.operators.decode import drafts
from mambatile_suites.operators.step.case import StepCase, values_of

LAYOUTS = ("sliced", "strided", "cropped")


@dataclass(frozen=True, kw_only=True)
class DecodeCase(StepCase):
    PREFIX = "decode"
    SIZES: ClassVar = {"b": "batch", "t": "tokens", "h": "heads", "g": "groups", "p": "headdim", "n": "dstate"}
    OPTIONS: ClassVar = {
        **{word: StepCase.OPTIONS[word] for word in (*STATES, "D", "Dp", "z", "bias", "softplus", "untied")},
        **drafts.OPTIONS,
        **{word: StepCase.OPTIONS[word] for word in (*StepCase.MIXES, *LAYOUTS, "misaligned")},
    }
    EXCLUSIVE = (tuple(STATES), ("D", "Dp"), ("tokens", "ragged"), drafts.KEEPING, LAYOUTS, tuple(StepCase.MIXES))
    ARGUMENTS: ClassVar = {
        **{name: StepCase.ARGUMENTS[name] for name in ("D", "Dp", "z", "dt_bias", "dt_softplus")},
        **drafts.ARGUMENTS,
        "dst_state_batch_indices": ("moved", "buffer"),
    }
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned")}
    EXAMPLE = "decode-b16-t4-h128-g8-n128-bf16-D-bias-softplus-each"

    tokens: int = 1  # of each request

    def with_other_scalars(self) -> Iterator[Self]:
        yield from (self.toggled(option) for option in ("softplus", "slot0"))


def make_inputs(case: DecodeCase, device: torch.device) -> Inputs:
    inputs = values_of(case, device, drafts.rows_of(case), drafts.slots_of(case))
    return inputs | drafts.routes(case, "state_batch_indices", inputs["state"], inputs["x"])


@st.composite
def drawn(draw: st.DrawFn) -> DecodeCase:
    groups = draw(st.sampled_from([1, 1, 2]))
    return DecodeCase(
        batch=draw(st.integers(1, 4)),
        tokens=draw(st.integers(1, 5) | st.sampled_from([4, 9])),
        heads=groups * draw(st.integers(1, 2 // groups)),
        groups=groups,
        headdim=draw(st.integers(1, 24) | st.sampled_from([16, 64])),
        dstate=draw(st.integers(1, 40) | st.sampled_from([16, 128])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(DecodeCase)),
        seed=draw(st.integers(0, 99)),
    )
