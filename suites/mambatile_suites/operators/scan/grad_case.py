"""A case of the scan's gradients: a case of the scan, what its results are multiplied with, and who asks."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from mambatile_suites.core.case import GradientCase
from mambatile_suites.core.supports import Supports
from mambatile_suites.operators.scan.case import (
    COTANGENT_LAYOUTS,
    DIFFERENTIABLE,
    GRAD_KINDS,
    GRAD_OPTIONS,
    NEEDS,
    RANGES,
    SOURCES,
    Case,
)

SHARED_COTANGENTS = ("dysummed", "dyexpanded")  # which cannot be zero in the padding alone


@dataclass(frozen=True, kw_only=True)
class GradCase(GradientCase, Case):
    PREFIX = "grad"
    DIFFERENTIABLE = DIFFERENTIABLE
    # mamba_ssm has no backward pass for a call that returns the sequences' states.
    OPTIONS: ClassVar = {
        word: meaning for word, meaning in Case.OPTIONS.items() if "varlen" not in (word, NEEDS.get(word))
    }
    OPTIONS |= GRAD_OPTIONS
    EXCLUSIVE = (
        *Case.EXCLUSIVE,
        ("nofinal", *SOURCES),
        tuple(COTANGENT_LAYOUTS),
        (*RANGES, "longsteps"),
        ("padded", "stateonly"),
        ("padded", *SHARED_COTANGENTS),
    )
    KINDS = GRAD_KINDS
    EXAMPLE = "grad-b2-l300-h4-g2-p64-n128-bf16-slow-D-init-s1"

    def asks_for_nothing(self) -> bool:
        return "stateonly" in self.options and set(self.wanted) <= {"C", "D", "z"}

    def flaw(self) -> str | None:
        if self.asks_for_nothing() and set(self.only) <= set(self.differentiable):
            return f"asks only for {' and '.join(self.wanted)}, on which the final state does not depend"
        return super().flaw()

    def but(self, **changes: Any) -> Self:
        changes["options"] = changes.get("options", self.options) - {"varlen"}
        case = super().but(**changes)
        options = case.options.difference(SOURCES if "nofinal" in case.options else ())
        options -= set() if options.isdisjoint({"stateonly", *SHARED_COTANGENTS}) else {"padded"}
        return replace(case, options=options)

    def narrowed(self, declared: Supports) -> Self:
        case = super().narrowed(declared)
        options = case.options if declared.final_gradient else case.options - {"stateonly"} | {"outonly"}
        case = case.but(options=options)
        return case.but(options=options - {"stateonly"}) if case.asks_for_nothing() else case
