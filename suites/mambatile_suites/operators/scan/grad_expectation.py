"""What a forward and a backward pass should give, and how far a result is from it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core.bounds import Compared, Judgement, coarsest, precision_of, unlike
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.operators.scan.expectation import Expectation, Reference, precision_of_call
from mambatile_suites.operators.scan.grad_inputs import HARNESS, Gradients
from mambatile_suites.operators.scan.grad_scales import Scales, title

WIDENING = 1.5  # a gradient passes through the gate's rounding too, and may be rounded once more to be added up
SHOWN = 3  # of the wrong gradients; the rest are only named


class GradientExpectation:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.wanted = inputs, HARNESS.wanted_of(inputs)
        self.forward = Expectation(HARNESS.arguments_of(inputs))
        self.reference = Reference(inputs, lambda log_decay: Scales(inputs, log_decay).blocks())

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        """`result` holds the fields of `Gradients`, in their order."""
        found, others = Gradients(*result), None if other is None else Gradients(*other)
        forward = self.forward.judge(found.results, tf32, others and others.results, widen)
        if forward.fault:
            return Judgement(forward.fault).during("While its inputs require grad")
        return self.judge_gradients(found._asdict(), tf32, others and others._asdict(), widen)

    def judge_gradients(
        self, found: Mapping[str, Any], tf32: bool, others: Mapping[str, Any] | None = None, widen: float = 1
    ) -> Judgement:
        outcomes = {name: Judgement(self._wrong_form(name, found.get(name))) for name in self.wanted}
        compared = {
            name: self._compared(name, found[name], others and others.get(name), tf32)
            for name, each in outcomes.items()
            if not each.fault and found.get(name) is not None
        }
        judged = self.reference.judge({title(name): each for name, each in compared.items()}, WIDENING * widen)
        outcomes |= {name: judged[title(name)] for name in compared}
        faults = {name: each.fault for name, each in outcomes.items() if each.fault}
        unshown = [f"Also wrong: the gradients of {', '.join([*faults][SHOWN:])}."] * (len(faults) > SHOWN)
        errors = {name: each.error if name in compared or each.fault else 0.0 for name, each in outcomes.items()}
        return Judgement(
            "\n".join([*[*faults.values()][:SHOWN], *unshown]) or None,
            max(each.element_share for each in outcomes.values()),
            max(each.tensor_share for each in outcomes.values()),
            math.nan if any(map(math.isnan, errors.values())) else max(errors.values()),
            errors,
        )

    def _wrong_form(self, name: str, gradient: Any) -> str | None:
        if gradient is not None:
            return unlike(title(name), gradient, self.inputs[name])
        # None is autograd's word for zero.
        blocks = (block for block in self.reference.blocks() if block.name == title(name))
        if any(block.residual(torch.zeros_like(block.exact), block.exact).any() for block in blocks):
            return (
                f"{title(name)} is None, though the results depend on it. If that is by design, declare the inputs "
                "that have one: gradients=x,B,C or gradients=false."
            )
        return None

    def _compared(self, name: str, gradient: Tensor, other: Any, tf32: bool) -> Compared:
        precision = coarsest([precision_of_call(self.inputs, tf32), precision_of(gradient.dtype, False)])
        return Compared(_by_head(name, gradient), precision, None if other is None else _by_head(name, other))


def _by_head(name: str, gradient: Tensor) -> Tensor:
    """Return a view with the four axes of `Expected`."""
    if name == "initial_states":
        return gradient.transpose(1, 2)
    if name in ("A", "D", "dt_bias"):
        return gradient.reshape(1, 1, len(gradient), -1)
    return gradient[..., None] if name == "dt" else gradient
