"""The cases of the norm and of its gradients, and their inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from hypothesis import strategies as st
from torch import Tensor

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, GradientCase, NamedCase, described_mixes
from mambatile_suites.core.gradients import WANTED
from mambatile_suites.core.inputs import Draws, Inputs, mixed
from mambatile_suites.core.operator import option_sets

MIXES: dict[str, tuple[str, ...]] = {f"mix{name}": (name,) for name in ("weight", "bias", "z")}


@dataclass(frozen=True, kw_only=True)
class NormCase(NamedCase):
    PREFIX = "norm"
    SIZES: ClassVar = {"r": "rows", "g": "groups", "w": "width"}
    OPTIONS: ClassVar = {
        "z": "a gate before the norm, as in Mamba-2",
        "zlast": "a gate after the norm",
        "bias": "a bias",
        "heads": "x is (rows, groups, width), and all groups share one weight, as attention's heads do",
        "shared": "x is (rows, groups * width), and all groups share one weight",
        "weight32": "the weight and the bias in float32",
        **described_mixes(MIXES),
        "bigeps": "an eps of 0.25, not 1e-5",
        "scaled": "each group has a scale of its own, from far below eps to past the root of float16's range, or zero",
        "sliced": "x and z are slices of one projection",
        "strided": "no tensor has a stride of 1",
        "permuted": "axis 1 is innermost",
        "cropped": "each tensor is a corner of a larger one",
        "misaligned": "no tensor starts at a multiple of 16 bytes",
    }
    EXCLUSIVE = (("z", "zlast"), ("heads", "shared"), ("sliced", *views.BY_OPTION), tuple(MIXES))
    ARGUMENTS: ClassVar = {"z": ("z", "zlast"), "bias": ("bias",)}
    MIXES = MIXES
    KINDS: ClassVar = {"views": ("sliced", *views.BY_OPTION, "misaligned")}
    SCALE = "rows"
    EXAMPLE = "norm-r2048-w5120-bf16-z"

    rows: int
    groups: int = 1
    width: int  # of one group

    def with_other_scalars(self) -> Iterator[Self]:
        yield self.toggled("bigeps")
        if self.options & {"z", "zlast"}:
            yield self.toggled("z").toggled("zlast")
        if self.groups > 1 and self.options.isdisjoint({"heads", "shared"}):
            yield self.but(groups=1, width=self.groups * self.width)


def layout_of(case: NormCase) -> Callable[[Tensor, bool], Tensor]:
    return next((view for word, view in views.BY_OPTION.items() if word in case.options), views.contiguous)


def make_inputs(case: NormCase, device: torch.device) -> Inputs:
    options, dtype = case.options, getattr(torch, DTYPES[case.dtype])
    sizes, misaligned = (case.rows, case.groups, case.width), "misaligned" in options
    draws = Draws(case.seed, device, case.rows * case.groups * case.width)
    lay_out = layout_of(case)

    x, z = draws.normal("x", *sizes), 2 * draws.normal("z", *sizes)
    if "scaled" in options:
        power = 10 * draws.uniform("scale", *sizes[:2], 1) - 7
        x = x * torch.where(power > -6, 10**power, 0)
    x, z = ((each if "heads" in options else each.flatten(1)).to(device, dtype) for each in (x, z))
    x, z = lay_out(x, misaligned), lay_out(mixed("z", z, case), misaligned)
    if "sliced" in options and z.dtype == dtype:
        x, z = views.slices([x, z], misaligned, leading=1)

    def per_channel(name: str) -> Tensor:
        values = draws.normal(name, case.width * (1 if options & {"heads", "shared"} else case.groups))
        return lay_out(
            mixed(name, values.to(device, torch.float32 if "weight32" in options else dtype), case), misaligned
        )

    inputs: Inputs = {"x": x, "weight": per_channel("weight"), "eps": 0.25 if "bigeps" in options else 1e-5}
    inputs["bias"] = per_channel("bias") if "bias" in options else None
    if options & {"z", "zlast"}:
        inputs |= {"z": z, "norm_before_gate": "zlast" in options}
    if case.groups > 1 and "heads" not in options:
        inputs["group_size"] = case.width
    return inputs


@st.composite
def drawn(draw: st.DrawFn, kind: type[NormCase] = NormCase) -> NormCase:
    return kind(
        rows=draw(st.integers(1, 12)),
        groups=draw(st.integers(1, 5) | st.just(1)),
        width=draw(st.integers(1, 1100) | st.sampled_from([64, 128, 768, 1024, 2560, 5120])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(kind)),
        seed=draw(st.integers(0, 99)),
    )


@dataclass(frozen=True, kw_only=True)
class NormGradCase(GradientCase, NormCase):
    PREFIX = "normgrad"
    DIFFERENTIABLE: ClassVar = {"x": (), "z": ("z", "zlast"), "weight": (), "bias": ("bias",)}
    EXAMPLE = "normgrad-r2048-w5120-bf16-z"


def make_grad_inputs(case: NormGradCase, device: torch.device) -> Inputs:
    inputs = make_inputs(case, device)
    dy = Draws(case.seed, device, inputs["x"].numel()).normal("dy", *inputs["x"].shape).to(inputs["x"])
    return inputs | {"dy": layout_of(case)(dy, "misaligned" in case.options), WANTED: case.wanted}
