"""Gated RMSNorm, `rmsnorm_fn`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.nn.functional import silu

from mambatile_reference.norm import norm
from mambatile_reference.peers import MAMBA_SSM, inductor, mamba_serving
from mambatile_suites.cases import views
from mambatile_suites.cases.draws import Draws, Inputs
from mambatile_suites.cases.names import DTYPES, NamedCase
from mambatile_suites.cases.option_sets import option_sets
from mambatile_suites.equivalence.bounds import Expected, Outcome, precision_of
from mambatile_suites.equivalence.parts import judge_parts, wrong_form
from mambatile_suites.operators.operator import Operator

AXES = ("row", "channel", "group", "")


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
        "scaled": "each group has a scale of its own, from far below eps to past the root of float16's range, or zero",
        "sliced": "x and z are slices of one projection",
        "strided": "no tensor has a stride of 1",
        "permuted": "axis 1 is innermost",
        "cropped": "each tensor is a corner of a larger one",
        "misaligned": "no tensor starts at a multiple of 16 bytes",
    }
    EXCLUSIVE = (("z", "zlast"), ("heads", "shared"), ("sliced", *views.BY_OPTION))
    SCALE = "rows"
    EXAMPLE = "norm-r2048-w5120-bf16-z"

    rows: int
    groups: int = 1
    width: int  # of one group


def layout_of(case: NormCase) -> Callable[[Tensor, bool], Tensor]:
    return next((view for word, view in views.BY_OPTION.items() if word in case.options), views.contiguous)


def by_group(tensor: Tensor, width: int) -> Tensor:
    """[row, group, channel] as the bounds want it, where groups count as heads."""
    return tensor.reshape(len(tensor), -1, width, 1).transpose(1, 2)


def make_inputs(case: NormCase, device: torch.device) -> Inputs:
    options, dtype = case.options, getattr(torch, DTYPES[case.dtype])
    sizes, misaligned = (case.rows, case.groups, case.width), "misaligned" in options
    draws = Draws(case.seed, device, case.rows * case.groups * case.width)
    lay_out = layout_of(case)

    x, z = draws.normal("x", *sizes), 2 * draws.normal("z", *sizes)
    if "scaled" in options:
        power = 10 * draws.uniform("scale", *sizes[:2], 1) - 7
        x = x * torch.where(power > -6, 10**power, 0)
    pair = [lay_out((each if "heads" in options else each.flatten(1)).to(device, dtype), misaligned) for each in (x, z)]
    x, z = views.slices(pair, misaligned, leading=1) if "sliced" in options else pair

    def per_channel(name: str) -> Tensor:
        values = draws.normal(name, case.width * (1 if options & {"heads", "shared"} else case.groups))
        return lay_out(values.to(device, torch.float32 if "weight32" in options else dtype), misaligned)

    inputs: Inputs = {"x": x, "weight": per_channel("weight"), "eps": 1e-5}
    inputs["bias"] = per_channel("bias") if "bias" in options else None
    if options & {"z", "zlast"}:
        inputs |= {"z": z, "norm_before_gate": "zlast" in options}
    if case.groups > 1 and "heads" not in options:
        inputs["group_size"] = case.width
    return inputs


class NormExpectation:
    def __init__(self, inputs: Inputs) -> None:
        self.x, self.width = inputs["x"], inputs.get("group_size", inputs["x"].shape[-1])
        exact = norm(**inputs)
        magnitude = exact.abs()
        if (bias := inputs["bias"]) is not None:  # which may cancel the other term
            offset = bias.double().repeat(self.x.shape[-1] // len(bias))
            offset = offset * silu(inputs["z"].double()) if inputs.get("norm_before_gate") else offset
            magnitude = (exact - offset).abs() + offset.abs()
        exact, magnitude, one = by_group(exact, self.width), by_group(magnitude, self.width), exact.new_ones(())
        self.part = Expected("The output", AXES, exact, magnitude, magnitude, one, 0 * one)

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Outcome:
        if fault := wrong_form("The output", result, self.x):
            return Outcome(fault)
        targets = None if other is None else [by_group(other, self.width)]
        precision = precision_of(self.x.dtype, False)
        return judge_parts([self.part], [by_group(result, self.width)], targets, [precision], widen)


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


def _cases(*names: str) -> list[NormCase]:
    return [NormCase.parse(name) for name in names]


OPERATOR = Operator(
    function="rmsnorm_fn",
    case=NormCase,
    make_inputs=make_inputs,
    expect=NormExpectation,
    peers={MAMBA_SSM.name: mamba_serving.rmsnorm_fn, "torch.compile": inductor.rmsnorm_fn},
    drawn=drawn,
    # With seed 1 the interpreter plays three multiprocessors, for which these are many rows.
    fixed=_cases(
        "norm-r2-w5120-bf16-z-sliced",
        "norm-r9-w2560-bf16-scaled-s1",
        "norm-r2-w2560-bf16-z",
        "norm-r5-g4-w1024-fp16-zlast-bias-scaled-s1",
        "norm-r19-g6-w128-bf16-heads-weight32-sliced-s1",
        "norm-r3-g3-w77-fp32-z-bias-shared-scaled-strided-misaligned",
        "norm-r2-w16500-fp16-zlast-bias",
    ),
    large=_cases("norm-r4099-w5120-bf16-z-scaled-sliced", "norm-r4099-g8-w128-bf16-heads-scaled-sliced"),
    features={"several groups": lambda case: case.groups > 1, "a partial tile": lambda case: case.width % 16 > 0},
    benchmarked=_cases(
        *(f"norm-r{rows}-w5120-bf16-z" for rows in (1, 16, 256, 2048, 16384)),  # Mamba-2 2.7B
        *(f"norm-r{rows}-g8-w1024-bf16-z" for rows in (16, 16384)),  # Nemotron-H
        *(f"norm-r{rows}-w2560-bf16" for rows in (16, 32768)),  # before each layer
        *(f"norm-r{rows}-g32-w128-bf16-heads" for rows in (16, 16384)),  # queries and keys
    ),
    compiled=_cases(
        "norm-r1-w5120-bf16-z",
        "norm-r16384-w5120-bf16-z",
        "norm-r16384-g32-w128-bf16-heads",
        "norm-r64-w20000-fp32-zlast-bias",
    ),
)
