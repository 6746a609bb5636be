"""The cases of the convolution's decode step, and their inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from hypothesis import strategies as st

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, NamedCase, described_mixes
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.operator import option_sets
from mambatile_suites.core.pools import chosen_slots
from mambatile_suites.operators.conv.case import LAYOUTS, filter_of

MIXES: dict[str, tuple[str, ...]] = {
    "mixstate": ("conv_state",),
    "mixweight": ("weight",),
    "mixbias": ("bias",),
    "mixring": ("cache_seqlens",),
    "mixslots": ("conv_state_indices",),
}


@dataclass(frozen=True, kw_only=True)
class ConvStepCase(NamedCase):
    PREFIX = "convstep"
    SIZES: ClassVar = {"b": "batch", "l": "length", "d": "dim", "w": "width", "k": "state_len"}
    OPTIONS: ClassVar = {
        "tokens": "x has an axis of tokens even if there is one",
        "last": "the state's channels are innermost, as serving engines keep them",
        "bias": "a bias",
        "silu": "the activation",
        "ring": "cache_seqlens",
        "indexed": "conv_state_indices shuffles the slots",
        "pool": "conv_state_indices picks from more slots than rows, and marks every third row as padding",
        "weight32": "the weight and the bias in float32",
        **described_mixes(MIXES),
        "sliced": "x is a slice of a projection",
        "strided": "no tensor has a stride of 1",
        "cropped": "each tensor is a corner of a larger one",
        "misaligned": "no tensor starts at a multiple of 16 bytes",
    }
    EXCLUSIVE = (("indexed", "pool"), LAYOUTS, tuple(MIXES))
    ARGUMENTS: ClassVar = {
        "bias": ("bias",),
        "activation": ("silu",),
        "cache_seqlens": ("ring",),
        "conv_state_indices": ("indexed", "pool"),
    }
    MIXES = MIXES
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned")}
    SCALE = "batch"
    EXAMPLE = "convstep-b16-d5376-bf16-bias-silu"

    batch: int
    length: int = 1
    dim: int
    width: int = 4
    state_len: int = 4

    def flaw(self) -> str | None:
        if self.state_len < self.width - 1:
            return f"has a state of {self.state_len} tokens, too few for its width of {self.width}"
        return super().flaw()

    def with_other_scalars(self) -> Iterator[Self]:
        yield self.toggled("silu")


def make_inputs(case: Any, device: torch.device) -> Inputs:
    options, dtype, batch = case.options, getattr(torch, DTYPES[case.dtype]), case.batch
    slots = 2 * batch + 1 if "pool" in options else batch
    draws = Draws(case.seed, device, slots * case.dim * case.state_len)
    x = placed("x", draws.normal("x", batch, case.length, case.dim), case, device, dtype)
    if "sliced" in options:
        x = views.slices([x], "misaligned" in options, 2 * case.dim + 16)[0]
    state = draws.normal("conv_state", slots, case.dim, case.state_len)
    state = placed("conv_state", state.mT if "last" in options else state, case, device, dtype)
    inputs = {
        "x": x.mT if case.length > 1 or "tokens" in options else x[:, 0],
        "conv_state": state.mT if "last" in options else state,
        **filter_of(case, draws, device),
    }
    if "ring" in options:
        inputs["cache_seqlens"] = placed(
            "cache_seqlens", 100 * draws.uniform("ring", batch) ** 3, case, device, torch.int32
        )
    if options & {"indexed", "pool"}:
        chosen = chosen_slots(case, draws, batch, slots)
        inputs["conv_state_indices"] = placed("conv_state_indices", chosen, case, device, torch.int32)
    return inputs


@st.composite
def drawn(draw: st.DrawFn) -> ConvStepCase:
    width = draw(st.sampled_from([4, 4, 3, 2]))
    return ConvStepCase(
        batch=draw(st.integers(1, 4)),
        length=draw(st.just(1) | st.integers(1, 11)),
        dim=draw(st.integers(1, 600) | st.sampled_from([128, 512])),
        width=width,
        state_len=width - 1 + draw(st.integers(0, 1) | st.integers(0, 9)),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(ConvStepCase)),
        seed=draw(st.integers(0, 99)),
    )
