"""The cases of the decode step, and their inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from hypothesis import strategies as st
from torch import Tensor

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, NamedCase, described_mixes, ungrouped
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.operator import option_sets
from mambatile_suites.core.pools import STATES, chosen_slots, index_dtype, state_dtype

LAYOUTS = ("sliced", *views.BY_OPTION)
MIXES: dict[str, tuple[str, ...]] = {
    f"mix{name.removeprefix('dt_')}": (name,) for name in ("dt", "A", "B", "C", "D", "z", "dt_bias")
}


@dataclass(frozen=True, kw_only=True)
class StepCase(NamedCase):
    PREFIX = "step"
    SIZES: ClassVar = {"b": "batch", "h": "heads", "g": "groups", "p": "headdim", "n": "dstate"}
    OPTIONS: ClassVar = {
        "statebf16": "the state in bfloat16, not float32",
        "statefp16": "the state in float16",
        "D": "D expanded from one value for each head",
        "Dp": "D per head and channel",
        "z": "a gate",
        "bias": "dt_bias",
        "softplus": "dt_softplus",
        "untied": "A, dt and dt_bias differ within a head, as in Mamba-1",
        "indexed": "state_batch_indices shuffles the slots",
        "pool": "state_batch_indices picks from more slots than rows, and marks every third row as padding",
        "int64": "state_batch_indices in int64",
        "narrow": "D and dt_bias in x's dtype",
        **described_mixes(MIXES),
        "sliced": "x, B and C are slices of one projection",
        "strided": "no tensor has a stride of 1",
        "permuted": "axis 1 is innermost",
        "cropped": "each tensor is a corner of a larger one",
        "misaligned": "no tensor starts at a multiple of 16 bytes",
    }
    EXCLUSIVE: ClassVar[tuple[tuple[str, ...], ...]] = (
        tuple(STATES),
        ("D", "Dp"),
        ("indexed", "pool"),
        LAYOUTS,
        tuple(MIXES),
    )
    ARGUMENTS: ClassVar = {
        **{name: (name,) for name in ("D", "Dp", "z")},
        "dt_bias": ("bias",),
        "dt_softplus": ("softplus",),
        "state_batch_indices": ("indexed", "pool"),
    }
    MIXES = MIXES
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned")}
    SCALE = "batch"
    EXAMPLE = "step-b16-h80-n128-bf16-D-bias-softplus"

    batch: int
    heads: int
    groups: int = 1
    headdim: int = 64
    dstate: int

    def flaw(self) -> str | None:
        return super().flaw() or ungrouped(self.heads, self.groups)

    def with_other_scalars(self) -> Iterator[Self]:
        yield self.toggled("softplus")


def make_inputs(case: StepCase, device: torch.device) -> Inputs:
    slots = 2 * case.batch + 1 if "pool" in case.options else case.batch
    inputs = values_of(case, device, (case.batch,), slots)
    if case.options & {"indexed", "pool"}:
        chosen = chosen_slots(case, Draws(case.seed, device, inputs["state"].numel()), case.batch, slots)
        inputs["state_batch_indices"] = placed("", chosen, case, device, index_dtype(case))
    return inputs


def values_of(case: StepCase, device: torch.device, rows: tuple[int, ...], slots: int) -> Inputs:
    """Return all but the indices. `rows` is the sizes of x before its heads."""
    options, dtype = case.options, getattr(torch, DTYPES[case.dtype])
    heads, head = case.heads, (case.heads, case.headdim)
    draws = Draws(case.seed, device, slots * math.prod(head) * case.dstate)
    small = dtype if "narrow" in options else torch.float32

    def put(values: Tensor, dtype: torch.dtype, name: str = "") -> Tensor:
        return placed(name, values, case, device, dtype)

    def between(name: str, low: float, high: float, *sizes: int) -> Tensor:
        return low * (high / low) ** draws.uniform(name, *sizes)

    inputs: Inputs = {"state": put(draws.normal("state", slots, *head, case.dstate), state_dtype(case))}
    sizes = {"x": head, "B": (case.groups, case.dstate), "C": (case.groups, case.dstate)}
    inputs |= {name: put(draws.normal(name, *rows, *each), dtype, name) for name, each in sizes.items()}
    if "sliced" in options:
        shared = {name: inputs[name] for name in sizes if inputs[name].dtype == dtype}
        inputs |= zip(shared, views.slices([*shared.values()], "misaligned" in options, leading=len(rows)), strict=True)

    # From steps that keep nearly all of the state to steps that keep none of it.
    own = (case.headdim, case.dstate) if "untied" in options else (1, 1)
    step = between("dt", 1e-4, 3.0, *rows, heads, own[0])
    inputs["A"] = put(-between("A", 1e-2, 100.0, heads, *own), torch.float32, "A").expand(*head, case.dstate)
    if "softplus" in options:
        inputs["dt_softplus"], step = True, step + torch.log(-torch.expm1(-step))
    if "bias" in options:
        bias = draws.normal("dt_bias", heads, own[0]) * (1 if "softplus" in options else 1e-2)
        inputs["dt_bias"], step = put(bias, small, "dt_bias").expand(head), step - bias
    inputs["dt"] = put(step, dtype, "dt").expand(*rows, *head)
    if options & {"D", "Dp"}:
        inputs["D"] = put(draws.normal("D", heads, case.headdim if "Dp" in options else 1), small, "D").expand(head)
    if "z" in options:
        inputs["z"] = put(draws.normal("z", *rows, *head), dtype, "z")
    return inputs


@st.composite
def drawn(draw: st.DrawFn) -> StepCase:
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    return StepCase(
        batch=draw(st.integers(1, 4)),
        heads=groups * draw(st.integers(1, 4 // groups)),
        groups=groups,
        headdim=draw(st.integers(1, 40) | st.sampled_from([16, 64, 80])),
        dstate=draw(st.integers(1, 136) | st.sampled_from([16, 64, 128, 256])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(StepCase)),
        seed=draw(st.integers(0, 99)),
    )
