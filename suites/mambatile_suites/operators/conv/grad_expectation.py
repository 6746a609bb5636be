"""What the convolution's gradients should be, from autograd through the float64 reference."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from mambatile_reference.conv1d import convolution
from mambatile_suites.core.bounds import (
    Compared,
    Expected,
    Judgement,
    judge_blocks,
    precision_of,
    together,
    unlike,
)
from mambatile_suites.core.gradients import Harness
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.operators.conv import expectation as forward


class Gradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    initial_states: Tensor | None
    results: Any


HARNESS = Harness(Gradients, ("dy", "dfinal"))


class ConvGradExpectation:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._forward = inputs, forward.ConvExpectation(HARNESS.arguments_of(inputs))
        self._kept = forward.kept_if_small(self._blocks(), inputs["x"])

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        found, compared = Gradients(*result), {}
        if fault := self._forward.judge((found.results,), tf32).fault:
            return Judgement(fault).during("While its inputs require grad")
        for name in HARNESS.wanted_of(self._inputs):
            title, gradient, like = f"The gradient of {name}", getattr(found, name), self._inputs[name]
            if fault := unlike(title, gradient, like):
                return Judgement(fault)
            compared[title] = Compared(forward.shaped(gradient), precision_of(like.dtype, False))
        return together(judge_blocks(self._kept or self._blocks(), compared, widen).values())

    def _blocks(self) -> Iterator[Expected]:
        """The scales are the gradients of the convolution with no activation, over sizes and over their squares."""
        for start, slab in forward.slabs(self._inputs):
            sizes = slab | {name: slab[name].abs() for name in (*forward.SIGNED, *HARNESS.cotangents) if name in slab}
            if slab.get("activation"):
                sums, terms = forward.before_activation(HARNESS.arguments_of(slab))
                bend = sums.sigmoid() * (-sums).sigmoid() * (2 + sums.abs())  # at least silu's second derivative
                sizes |= {"dy": sizes["dy"] * (forward.slope_of(sums) + bend * terms), "activation": None}
            squares = sizes | {
                name: sizes[name] ** 2 for name in (*forward.SIGNED, *HARNESS.cotangents) if name in slab
            }
            exact, magnitude, spread = (HARNESS.differentiate(convolution, each) for each in (slab, sizes, squares))
            for name in HARNESS.wanted_of(slab):
                scales = getattr(magnitude, name), getattr(spread, name).sqrt()
                yield forward.block_of(f"The gradient of {name}", getattr(exact, name), *scales, start)
