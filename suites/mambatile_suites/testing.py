"""The equivalence suite, for other projects' pytest suites. docs/check.md has examples."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from hypothesis import strategies as st

from mambatile_reference.scan import scan
from mambatile_suites.check.examine import assert_passes
from mambatile_suites.check.plan import draw
from mambatile_suites.core import registry
from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.definition import define_operator
from mambatile_suites.core.device import default_device
from mambatile_suites.core.gradients import WANTED, Harness
from mambatile_suites.core.implementation import Implementation
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.kept import REGRESSIONS, read_kept
from mambatile_suites.core.markers import prepared_by, tunable
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.supports import Supports, declared_by, supports
from mambatile_suites.operators.scan.case import DIFFERENTIABLE, Case
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.grad_expectation import GradientExpectation
from mambatile_suites.operators.scan.grad_inputs import COTANGENTS

__all__ = [
    "Case",
    "GradCase",
    "Harness",
    "Implementation",
    "Judgement",
    "NamedCase",
    "Operator",
    "assert_equivalent",
    "assert_gradients",
    "assert_result",
    "cases",
    "define_operator",
    "drawn_cases",
    "fixed_cases",
    "make_inputs",
    "prepared_by",
    "scan",
    "supports",
    "tunable",
]

Function = Callable[..., Any]
Named = str | Operator[Any]  # an operator, its name or its module:OBJECT


def cases(within: Function | Supports | None = None, operator: Named = registry.DEFAULT) -> st.SearchStrategy[Any]:
    """A Hypothesis strategy. Given a declaration, or a function that has one, its cases stay inside that."""
    return registry.load(operator).drawn().map(_declaration(within, operator).fit).filter(bool)


def fixed_cases(
    within: Function | Supports | None = None, operator: Named = registry.DEFAULT, large: bool = False
) -> list[str]:
    """The names of the cases that every run has, for `pytest.mark.parametrize`. The large ones need a large GPU."""
    described = registry.load(operator)
    kept = [case for case in read_kept(REGRESSIONS) if type(case) is described.case]
    planned = [*described.fixed, *kept, *described.covering(), *(described.large if large else ())]
    fitted = map(_declaration(within, operator).fit, planned)
    return list(dict.fromkeys(case.name for case in fitted if case))


def drawn_cases(count: int, seed: int = 0, operator: Named = registry.DEFAULT) -> list[str]:
    """Return the names of the cases that `mambatile check --examples COUNT --seed SEED` draws."""
    return [case.name for case in draw(registry.load(operator), count, seed)]


def make_inputs(case: NamedCase | str, device: torch.device | str | None = None) -> Inputs:
    """The call's keyword arguments, by default on the GPU if there is one.

    A case of the gradients adds its cotangents, and the names of the inputs that are to require grad.
    """
    case = _parsed(case)
    return registry.operator_of(case).make_inputs(case, _device(device))


def assert_equivalent(function: Function, case: NamedCase | str, device: torch.device | str | None = None) -> None:
    """Hold a function to the reference and to every property, on one case and in this process.

    Raises AssertionError for a fault, and NotImplementedError for a case that the function does not support.
    """
    __tracebackhide__ = True
    case = _parsed(case)
    declared = _declaration(function, registry.operator_of(case).name)
    assert_passes(function, declared, case, _device(device))


def assert_result(result: Any, inputs: Inputs, operator: Named = registry.DEFAULT, tf32: bool = True) -> None:
    """Hold a call's result to the reference under both bounds. `inputs` are its keyword arguments, as they were."""
    __tracebackhide__ = True
    with torch.no_grad():
        fault = registry.load(operator).expect(inputs).judge(result, tf32).fault
    if fault:
        raise AssertionError(fault)


def assert_gradients(gradients: Mapping[str, torch.Tensor | None], inputs: Inputs, tf32: bool = True) -> None:
    """Hold gradients, by the names of their inputs, to the reference under both bounds.

    `inputs` are the scan's keyword arguments, with the cotangents `dout` and `dfinal_states`, or one of those.
    """
    __tracebackhide__ = True
    given = [name for name in DIFFERENTIABLE if inputs.get(name) is not None]
    if not gradients or set(gradients) - set(given):
        raise ValueError(f"gradients has the keys {list(gradients)}. Give one or more of {', '.join(given)}.")
    if all(inputs.get(name) is None for name in COTANGENTS):
        raise ValueError("inputs has no cotangent. Add dout, dfinal_states or both.")
    with torch.no_grad():
        expectation = GradientExpectation(inputs | {WANTED: tuple(gradients)})
        fault = expectation.judge_gradients(gradients, tf32).fault
    if fault:
        raise AssertionError(fault)


def _declaration(within: Function | Supports | None, operator: Named) -> Supports:
    declared = within if isinstance(within, Supports) else declared_by(within)
    declared.check(registry.load(operator).case)
    return declared


def _parsed(case: NamedCase | str) -> NamedCase:
    return registry.parse_case(case) if isinstance(case, str) else case


def _device(device: torch.device | str | None) -> torch.device:
    return default_device() if device is None else torch.device(device)
