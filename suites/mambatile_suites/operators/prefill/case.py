"""The cases of prefill, and their inputs. The values are those of a row of the scan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from hypothesis import strategies as st

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, ungrouped
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.operator import option_sets
from mambatile_suites.core.pools import STATES, state_dtype
from mambatile_suites.core.storage import tensors_of
from mambatile_suites.operators.prefill import requests
from mambatile_suites.operators.prefill.requests import PER_TOKEN, RequestsCase
from mambatile_suites.operators.scan import case as scan
from mambatile_suites.operators.scan.inputs import values_of

OF_THE_SCAN = ("D", "Dp", "z", "bias", "softplus", "limit", "dt32", "spikes", "big")
MIXES = {word: scan.MIXES[word] for word in ("mixA", "mixB", "mixC", "mixD", "mixz", "mixbias", "mixinit")}
LAYOUTS = ("sliced", "strided", "cropped")


@dataclass(frozen=True, kw_only=True)
class PrefillCase(RequestsCase):
    PREFIX = "prefill"
    SIZES: ClassVar = {"r": "requests", "l": "length", "h": "heads", "g": "groups", "p": "headdim", "n": "dstate"}
    WORDS: ClassVar = scan.Case.WORDS
    OPTIONS: ClassVar = {
        "statebf16": "the pool in bfloat16, not float32",
        "statefp16": "the pool in float16",
        **{word: scan.OPTIONS[word] for word in OF_THE_SCAN},
        **requests.OPTIONS,
        "given": "initial_states, in the place of the slots'",
        **{word: scan.OPTIONS[word] for word in (*MIXES, *LAYOUTS, "misaligned")},
    }
    EXCLUSIVE = (("big", *STATES), ("D", "Dp"), requests.INDEXED, LAYOUTS, tuple(MIXES))
    ARGUMENTS: ClassVar = {
        **{name: scan.ARGUMENTS[name] for name in ("D", "Dp", "z", "dt_bias", "dt_softplus")},
        **requests.ARGUMENTS,
        "dt_limit": ("limit",),
        "out": ("out",),
        "initial_states": ("given",),
    }
    MIXES = MIXES
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned"), "overflow": ("big",)}
    EXAMPLE = "prefill-r8-l8192-h128-g8-n128-bf16-D-bias-softplus-indexed"

    heads: int
    groups: int = 1
    headdim: int = 64
    dstate: int
    decay: str = scan.PUBLISHED

    def flaw(self) -> str | None:
        return super().flaw() or ungrouped(self.heads, self.groups)

    def with_other_scalars(self) -> Iterator[Self]:
        yield from (self.toggled(option) for option in ("softplus", "limit"))


def make_inputs(case: PrefillCase, device: torch.device) -> Inputs:
    options, state = case.options, (case.heads, case.headdim, case.dstate)
    sizes = {name: getattr(case, name) for name in ("length", "heads", "groups", "headdim", "dstate", "dtype", "decay")}
    values = values_of(scan.Case(batch=1, **sizes, options=options.intersection(OF_THE_SCAN), seed=case.seed), device)
    inputs = {name: value for name, value in values.items() if name in ("dt_softplus", "dt_limit")}
    for name, tensor in tensors_of(values).items():
        inputs[name] = placed(name, tensor[0] if name in PER_TOKEN else tensor, case, device, tensor.dtype)
    if "sliced" in options:
        shared = {name: inputs[name] for name in "xBC" if inputs[name].dtype == inputs["x"].dtype}
        inputs |= zip(shared, views.slices([*shared.values()], "misaligned" in options, leading=1), strict=True)
    if "given" in options:
        initial = Draws(case.seed, device, 0).normal("initial_states", case.requests, *state)
        inputs["initial_states"] = placed("initial_states", initial, case, device, state_dtype(case))
    return requests.with_requests(inputs, case, state, state_dtype(case))


@st.composite
def drawn(draw: st.DrawFn) -> PrefillCase:
    length = draw(st.integers(4, 200) | st.sampled_from([64, 128, 129, 600, 1100]))
    widest, groups = 40 if length < 600 else 12, draw(st.sampled_from([1, 1, 2]))
    return PrefillCase(
        requests=min(draw(st.integers(1, 3 if length >= 600 else 9)), length // 2),
        length=length,
        heads=groups * draw(st.integers(1, 3 // groups)),
        groups=groups,
        headdim=draw(st.integers(1, widest) | st.sampled_from([16, 64, 80])),
        dstate=draw(st.integers(1, widest) | st.sampled_from([16, 64, 128, 272])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        decay=draw(st.sampled_from(["slow", "slow", "none", "mixed", "fast", scan.PUBLISHED])),
        options=draw(option_sets(PrefillCase)) - {"graph"},
        seed=draw(st.integers(0, 99)),
    )
