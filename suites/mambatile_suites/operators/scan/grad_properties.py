"""What holds for a backward pass besides equality."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from mambatile_suites.core import storage
from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.implementation import Function
from mambatile_suites.core.operator import Property, Trial
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.grad_inputs import HARNESS, Gradients
from mambatile_suites.operators.scan.properties import LOUD, a_sequence, judged


def after_another_call(trial: Trial[GradCase]) -> Judgement:
    """As in a model, where the later layers run in between."""
    inputs, others = trial.copy(), trial.copy()
    for name in ("x", "dt", "A", "B", "C", "z", "initial_states"):
        if name in others:
            storage.distinct(others[name]).mul_(0.5)
    if "seq_idx" in others:
        storage.distinct(others["seq_idx"]).zero_()

    def interleaved(function: Function) -> Gradients:
        graph = HARNESS.forward(function, inputs)
        HARNESS.differentiate(function, others)
        return HARNESS.backward(graph, inputs)

    return judged(trial, trial.using(interleaved), "With another call between its forward and its backward pass")


def twice(trial: Trial[GradCase]) -> Judgement | None:
    inputs = trial.copy()

    def second(function: Function) -> Gradients | None:
        graph = HARNESS.forward(function, inputs)
        # It may free what it saved, and say so. It may not answer wrongly.
        with suppress(RuntimeError, AttributeError, TypeError):
            HARNESS.backward(graph, inputs, retain=True)
            return HARNESS.backward(graph, inputs)
        return None

    found = trial.using(second)
    return found and judged(trial, found, "In a second backward pass, after retain_graph=True")


def apart(trial: Trial[GradCase]) -> Judgement | None:
    case, inputs = trial.case, trial.copy()
    has_others = case.batch > 1 or "packed" in case.options
    # In float16 there is little room, and an implementation may be declared to have no more in other dtypes.
    is_roomy = case.dtype != "fp16" and trial.supports(case.but(options=case.options | {"loud"}))
    if not has_others or not is_roomy or "dout" not in inputs or 0 in inputs["dout"].stride():
        return None
    row, tokens = a_sequence(case)
    inputs["dout"] *= LOUD
    inputs["dout"][row, tokens] = trial.inputs["dout"][row, tokens]
    found, spliced = trial.call(inputs), Gradients(*storage.cloned(trial.result))
    # Not dt: a running sum within a chunk may pass through the other sequences.
    for name in ("x", "B", "C", "z"):
        if getattr(found, name) is not None and getattr(spliced, name) is not None:
            getattr(spliced, name)[row, tokens] = getattr(found, name)[row, tokens]
    return judged(
        trial, spliced, f"With other cotangents outside tokens {tokens.start} to {tokens.stop - 1} of row {row}"
    )


def per_token(result: Any) -> list[Tensor | None]:
    found = Gradients(*result)
    return [found.x, found.dt, found.B, found.C, found.z]


PROPERTIES: dict[str, Property[GradCase]] = {
    "another call in between": after_another_call,
    "backward twice": twice,
    "no gradient leaves its sequence": apart,
}
