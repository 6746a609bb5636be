"""The norm's gradients: a forward and a backward pass of `rmsnorm_fn`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from mambatile_reference.norm import norm as reference
from mambatile_reference.peers import MAMBA_SSM, mamba_serving
from mambatile_suites.cases.draws import Draws, Inputs
from mambatile_suites.equivalence.bounds import Expected, Outcome, precision_of
from mambatile_suites.equivalence.differentiation import refusals
from mambatile_suites.equivalence.parts import judge_parts, wrong_form
from mambatile_suites.operators import norm
from mambatile_suites.operators.operator import Function, NoGradientsError, Operator


@dataclass(frozen=True, kw_only=True)
class NormGradCase(norm.NormCase):
    PREFIX = "normgrad"
    EXAMPLE = "normgrad-r2048-w5120-bf16-z"


def make_inputs(case: norm.NormCase, device: torch.device) -> Inputs:
    inputs = norm.make_inputs(case, device)
    dy = Draws(case.seed, device, inputs["x"].numel()).normal("dy", *inputs["x"].shape).to(inputs["x"])
    return inputs | {"dy": norm.layout_of(case)(dy, "misaligned" in case.options)}


def leaves_of(inputs: Inputs) -> dict[str, Tensor]:
    return {name: inputs[name] for name in ("x", "z", "weight", "bias") if inputs.get(name) is not None}


def differentiate(function: Function, inputs: Inputs) -> tuple[Tensor | None, ...]:
    leaves = {name: each.detach().requires_grad_() for name, each in leaves_of(inputs).items()}
    arguments = inputs | leaves
    dy = arguments.pop("dy")
    with torch.enable_grad(), refusals():
        y = function(**arguments)
        if not y.requires_grad:
            raise NoGradientsError("Its result does not require grad.")
        return torch.autograd.grad(y, list(leaves.values()), dy, allow_unused=True)


class NormGradExpectation:
    def __init__(self, inputs: Inputs) -> None:
        self.leaves, self.width = leaves_of(inputs), inputs.get("group_size", inputs["x"].shape[-1])
        wide = inputs | {name: inputs[name].double() for name in (*self.leaves, "dy")}
        self.parts = []
        for name, exact, terms in zip(self.leaves, differentiate(reference, wide), self._terms(wide), strict=True):
            assert exact is not None
            exact, one = self._shaped(exact), exact.new_ones(())
            magnitude, spread = (each.sum_to_size(exact.shape) for each in (terms, terms.square()))
            self.parts.append(
                Expected(f"The gradient of {name}", norm.AXES, exact, magnitude, spread.sqrt(), one, 0 * one)
            )

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Outcome:
        likes = self.leaves.values()
        if fault := next(filter(None, map(wrong_form, (part.name for part in self.parts), result, likes)), None):
            return Outcome(fault)
        targets = None if other is None else [self._shaped(each) for each in other]
        precisions = [precision_of(like.dtype, False) for like in likes]
        return judge_parts(self.parts, [self._shaped(each) for each in result], targets, precisions, widen)

    def _shaped(self, tensor: Tensor) -> Tensor:
        return norm.by_group(tensor[None] if tensor.ndim == 1 else tensor, self.width)

    def _terms(self, inputs: Inputs) -> Iterator[Tensor]:
        """For each leaf, the size of what each element adds to its gradient before anything cancels."""
        x, z, weight, bias, dy = (
            None if inputs.get(name) is None else self._shaped(inputs[name])
            for name in ("x", "z", "weight", "bias", "dy")
        )
        assert x is not None
        assert weight is not None
        assert dy is not None
        gate, is_last = 1.0 if z is None else silu(z).abs(), inputs.get("norm_before_gate")
        before, after = (1.0, gate) if is_last else (gate, 1.0)
        v, g = x.abs() * before, dy.abs() * after
        scale = (v.square().mean(1, keepdim=True) + inputs["eps"]).rsqrt()
        n, weighted = v * scale, g * weight.abs()
        dv = scale * (weighted + n * (weighted * n).mean(1, keepdim=True))
        yield dv * before
        if z is not None:
            slope = z.sigmoid() * (1 + z.abs() * (-z).sigmoid())
            yield slope * (
                dy.abs() * (n * weight.abs() + (0 if bias is None else bias.abs())) if is_last else dv * x.abs()
            )
        yield g * n
        if bias is not None:
            yield g


def _cases(*names: str) -> list[norm.NormCase]:
    return [NormGradCase.parse(f"normgrad-{name}") for name in names]


OPERATOR = Operator(
    function="rmsnorm_fn",
    case=NormGradCase,
    make_inputs=make_inputs,
    call=differentiate,
    work=differentiate,
    expect=NormGradExpectation,
    peers={MAMBA_SSM.name: mamba_serving.rmsnorm_fn},
    drawn=partial(norm.drawn, NormGradCase),
    # With seed 1 the interpreter plays three multiprocessors, whose few blocks may take several turns.
    fixed=_cases(
        "r5-w5120-bf16-z-sliced-s1",
        "r9-w1536-bf16-scaled-s1",
        "r5-g4-w1024-fp16-zlast-bias-scaled-s1",
        "r19-g6-w128-bf16-heads-weight32-sliced-s1",
        "r3-g3-w77-fp32-z-bias-shared-scaled-strided-misaligned",
        "r37-g5-w24-fp32-zlast-permuted-s1",
        "r9-g2-w8200-fp32-zlast-bias",
    ),
    large=_cases("r4099-w5120-bf16-z-weight32-scaled-sliced", "r4099-g8-w128-bf16-heads-scaled-sliced"),
    features=norm.OPERATOR.features,
    benchmarked=_cases(
        "r16384-w1536-bf16-z",  # Mamba-2 130M
        "r16384-w5120-bf16-z",  # Mamba-2 2.7B
        "r16384-g8-w1024-bf16-z",  # Nemotron-H
        "r16384-g32-w128-bf16-heads",  # queries and keys
    ),
    compiled=_cases("r16384-w5120-bf16-z"),
)
