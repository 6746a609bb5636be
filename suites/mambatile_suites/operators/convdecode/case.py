"""The cases of the engines' convolution step, and their inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from hypothesis import strategies as st

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, NamedCase
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.operator import option_sets
from mambatile_suites.operators.conv.case import LAYOUTS, filter_of
from mambatile_suites.operators.convprefill.case import ConvPrefillCase
from mambatile_suites.operators.convstep.case import ConvStepCase
from mambatile_suites.operators.decode import drafts

MIXES = {word: ConvStepCase.MIXES[word] for word in ("mixstate", "mixweight", "mixbias")}


@dataclass(frozen=True, kw_only=True)
class ConvDecodeCase(NamedCase):
    PREFIX = "convdecode"
    SIZES: ClassVar = {"b": "batch", "t": "tokens", "d": "dim", "w": "width"}
    OPTIONS: ClassVar = {
        **{word: ConvPrefillCase.OPTIONS[word] for word in ("last", "bias", "silu", "weight32", "long")},
        **drafts.OPTIONS,
        "window": "num_accepted_tokens counts within a request's one slot",
        **{word: ConvStepCase.OPTIONS[word] for word in (*MIXES, *LAYOUTS, "misaligned")},
    }
    EXCLUSIVE = (("tokens", "ragged"), (*drafts.KEEPING, "window"), LAYOUTS, tuple(MIXES))
    ARGUMENTS: ClassVar = {
        "bias": ("bias",),
        "activation": ("silu",),
        **drafts.ARGUMENTS,
        "num_accepted_tokens": (*drafts.TABLES, "window"),
        "dst_conv_state_indices": ("moved", "buffer"),
    }
    MIXES = MIXES
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned")}
    SCALE = "batch"
    EXAMPLE = "convdecode-b16-t4-d10240-bf16-last-bias-silu-window"

    batch: int
    tokens: int = 1  # of each request
    dim: int
    width: int = 4

    def flaw(self) -> str | None:
        is_unfit = "window" in self.options and ("tree" in self.options or self.width < 2)
        return super().flaw() or ("has a window, which takes no tree and no width of 1" if is_unfit else None)

    def but(self, **changes: Any) -> Self:
        case = super().but(**changes)
        return case.toggled("tree") if case.options >= {"window", "tree"} else case

    def with_other_scalars(self) -> Iterator[Self]:
        yield from (self.toggled(option) for option in ("silu", "slot0"))


def make_inputs(case: Any, device: torch.device) -> Inputs:
    options, dtype, slots, rows = (
        case.options,
        getattr(torch, DTYPES[case.dtype]),
        drafts.slots_of(case),
        drafts.rows_of(case),
    )
    kept = case.width - 1 + (case.tokens - 1) * ("window" in options) + 2 * ("long" in options)
    draws = Draws(case.seed, device, slots * case.dim * kept)
    x = placed("x", draws.normal("x", *rows, case.dim), case, device, dtype)
    if "sliced" in options:
        x = views.slices([x], "misaligned" in options, 2 * case.dim + 16, leading=len(rows))[0]
    pool = draws.normal("conv_state", slots, case.dim, kept)
    pool = placed("conv_state", pool.mT if "last" in options else pool, case, device, dtype)
    x, pool = x.mT if len(rows) == 2 else x, pool.mT if "last" in options else pool
    return {
        "x": x,
        "conv_state": pool,
        **filter_of(case, draws, device),
        **drafts.routes(case, "conv_state_indices", pool, x),
    }


@st.composite
def drawn(draw: st.DrawFn) -> ConvDecodeCase:
    return ConvDecodeCase(
        batch=draw(st.integers(1, 4)),
        tokens=draw(st.integers(1, 5) | st.sampled_from([4, 9])),
        dim=draw(st.integers(1, 40) | st.sampled_from([256, 300])),
        width=draw(st.sampled_from([4, 4, 3, 2])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(ConvDecodeCase)),
        seed=draw(st.integers(0, 99)),
    ).but()
