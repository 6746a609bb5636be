"""What a forward and a backward pass should give, and how far a result is from it."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core.bounds import Expected, Judgement, Precision, assess, precision_of, residual, wrong_form
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.operators.scan.expectation import drifted_log_decays, exact_log_decays, expect
from mambatile_suites.operators.scan.grad_inputs import HARNESS, Gradients
from mambatile_suites.operators.scan.grad_scales import Scales

WIDENING = 1.5  # a gradient passes through the gate's rounding too, and may be rounded once more to be added up
SHOWN = 3  # of the wrong gradients; the rest are only named


class GradientExpectation:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.forward = expect(HARNESS.arguments_of(inputs))
        parts = Scales(inputs, exact_log_decays(inputs)).parts()
        self.parts = {name: parts[name] for name in HARNESS.wanted_of(inputs)}

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        """`result` holds the fields of `Gradients`, in their order."""
        found, others = Gradients(*result), None if other is None else Gradients(*other)
        forward = self.forward.judge(found.results, tf32, others and others.results, widen)
        if forward.fault:
            return Judgement(f"While its inputs require grad:\n{forward.fault}")
        return self.judge_gradients(found._asdict(), tf32, others and others._asdict(), widen)

    def judge_gradients(
        self, found: Mapping[str, Any], tf32: bool, others: Mapping[str, Any] | None = None, widen: float = 1
    ) -> Judgement:
        outcomes = {
            name: self._judged(name, found.get(name), others and others.get(name), tf32, WIDENING * widen)
            for name in self.parts
        }
        faults = {name: each.fault for name, each in outcomes.items() if each.fault}
        unshown = [f"Also wrong: the gradients of {', '.join([*faults][SHOWN:])}."] * (len(faults) > SHOWN)
        errors = {name: each.error for name, each in outcomes.items()}
        return Judgement(
            "\n".join([*[*faults.values()][:SHOWN], *unshown]) or None,
            max(each.element_share for each in outcomes.values()),
            max(each.tensor_share for each in outcomes.values()),
            math.nan if any(map(math.isnan, errors.values())) else max(errors.values()),
            errors,
        )

    @cached_property
    def _parts_with_drift(self) -> dict[str, list[Expected]]:
        """The parts with their whole bounds. That takes a second pass, which a result within the rest is spared."""
        drifted = Scales(self.inputs, drifted_log_decays(self.inputs)).parts()
        return {name: list(map(Expected.with_drift, parts, drifted[name])) for name, parts in self.parts.items()}

    def _judged(self, name: str, gradient: Any, other: Any, tf32: bool, widen: float) -> Judgement:
        outcome = self._held_to(self.parts[name], name, gradient, other, tf32, widen)
        if outcome.fault:
            return self._held_to(self._parts_with_drift[name], name, gradient, other, tf32, widen)
        return outcome

    def _held_to(
        self, parts: list[Expected], name: str, gradient: Any, other: Any, tf32: bool, widen: float
    ) -> Judgement:
        like = self.inputs[name]
        if gradient is None:  # autograd's word for zero
            if not any(residual(torch.zeros_like(part.exact), part.exact, part).any() for part in parts):
                return Judgement(None, error=0.0)
            return Judgement(
                f"{parts[0].name} is None, though the results depend on it. If that is by design, declare the inputs "
                "that have one: gradients=x,B,C or gradients=false."
            )
        if fault := wrong_form(parts[0].name, gradient, like):
            return Judgement(fault)
        precision = Precision(*map(max, precision_of(self.inputs["x"].dtype, tf32), precision_of(like.dtype, False)))
        assessments, lost, size = [], 0.0, 0.0
        for part in parts:
            actual = _covered(name, gradient, part)
            target = part.exact if other is None else _covered(name, other, part)
            assessments.append(assess(actual, target, part, precision, widen))
            lost += residual(actual.double(), part.exact, part).square().sum().item()
            size += part.exact.square().sum().item()
        fault = next((each.fault for each in assessments if each.fault), None)
        if not fault and len(parts) > 1 and not (finite := gradient.isfinite().flatten(2).all(2)).all():
            fault = "{} is not finite at batch {}, token {}.".format(parts[0].name, *(~finite).nonzero()[0].tolist())
        return Judgement(
            fault,
            max(each.element_share for each in assessments),
            max(each.tensor_share for each in assessments),
            math.sqrt(lost / size if size else lost),
        )


def _covered(name: str, gradient: Tensor, part: Expected) -> Tensor:
    gradient = gradient.detach()
    if name == "initial_states":
        return gradient.transpose(1, 2)
    if name in ("x", "B", "C", "z"):
        return gradient[:, part.start : part.start + part.exact.shape[1]]
    return gradient.reshape(part.exact.shape)
