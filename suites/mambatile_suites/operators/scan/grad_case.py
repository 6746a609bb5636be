"""A case of the scan's gradients: a case of the scan, what its results are multiplied with, and who asks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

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
class GradCase(Case):
    PREFIX = "grad"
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

    only: tuple[str, ...] = ()  # the inputs that require grad ("only.x.dt_bias"), if not all do

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name, words in DIFFERENTIABLE.items() if not words or self.options.intersection(words))

    @property
    def wanted(self) -> tuple[str, ...]:
        return self.only or self.differentiable

    def asks_for_nothing(self) -> bool:
        return "stateonly" in self.options and set(self.wanted) <= {"C", "D", "z"}

    def flaw(self) -> str | None:
        if absent := [name for name in self.only if name not in self.differentiable]:
            return f"asks for the gradient of {absent[0]}, which is none of {', '.join(self.differentiable)}"
        if self.asks_for_nothing():
            return f"asks only for {' and '.join(self.wanted)}, on which the final state does not depend"
        return super().flaw()

    def but(self, **changes: Any) -> Self:
        changes["options"] = changes.get("options", self.options) - {"varlen"}
        case = super().but(**changes)
        only = tuple(name for name in case.differentiable if name in case.only)
        options = case.options.difference(SOURCES if "nofinal" in case.options else ())
        options -= set() if options.isdisjoint({"stateonly", *SHARED_COTANGENTS}) else {"padded"}
        return replace(case, options=options, only=() if only == case.differentiable else only)

    def narrowed(self, declared: Supports) -> Self:
        case = super().narrowed(declared)
        options = case.options if declared.final_gradient else case.options - {"stateonly"} | {"outonly"}
        offered = DIFFERENTIABLE if declared.gradients is None else declared.gradients
        case = case.but(options=options, only=[name for name in case.wanted if name in offered] or offered)
        return case.but(options=options - {"stateonly"}) if case.asks_for_nothing() else case

    def obeys(self, declared: Supports) -> bool:
        return super().obeys(declared) and (declared.gradients is None or set(self.wanted) <= set(declared.gradients))

    def simpler(self) -> Iterator[Self]:
        yield self.but(only=())
        yield from super().simpler()

    @classmethod
    def _read(cls, word: str) -> tuple[str, Any] | None:
        first, *names = word.split(".")
        return ("only", tuple(dict.fromkeys(names))) if first == "only" and names else super()._read(word)

    @classmethod
    def parse(cls, name: str) -> Self:
        return super().parse(name).but()  # which puts `only` in order

    def _option_words(self) -> list[str]:
        return [*super()._option_words(), *[".".join(("only", *self.only))] * bool(self.only)]
