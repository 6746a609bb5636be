"""An implementation's tuning space. A user's function has one if it names keyword arguments to search."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning.space import Configuration, Family, Space
from mambatile_suites.core import registry, storage
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import Implementation, as_it_is
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.markers import CANDIDATES, with_keywords
from mambatile_suites.core.operator import Judge
from mambatile_suites.stacks.current import NAMING, installed_packages

KEYWORDS = "keywords"  # in a kernel's place in a configuration
PROBE_LENGTH = 512


def space_of(implementation: Implementation, operator: str) -> Space | None:
    if implementation.candidates and not implementation.on_cpu:
        return KeywordSpace(implementation.name, operator)
    return implementation.space


def shape_of(space: Space, case: NamedCase) -> Any:
    """Return a case as a space knows it."""
    if isinstance(space, KeywordSpace):
        return CaseShape(case, getattr(case, case.SCALE))
    return registry.operator_of(case).shape_of(case)


class CaseShape(NamedTuple):
    case: NamedCase
    length: int  # the size that varies within its family


class _Expected(NamedTuple):
    judge: Judge
    given: Inputs
    untouched: Inputs


@dataclass(frozen=True)
class KeywordSpace:
    """The function's defaults are its policy, and the operator's own reference judges each candidate."""

    impl: str
    operator: str

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.-]", "_", self.impl)

    def kind(self, shape: CaseShape) -> str:
        return shape.case.family

    def families(self, shape: CaseShape, gpu: Gpu) -> list[Family]:
        return [{KEYWORDS: getattr(registry.function_of(self.impl), CANDIDATES)}]

    def policy(self, shape: CaseShape, gpu: Gpu) -> Configuration:
        return {KEYWORDS: {}}

    def sources(self) -> list[Path]:
        module = inspect.getmodule(registry.function_of(self.impl))
        return [Path(file)] if (file := getattr(module, "__file__", "")).endswith(".py") else []

    def compilers(self) -> dict[str, str]:
        return {name: version for name, version in installed_packages().items() if name in NAMING}

    def searchable(self) -> Space:
        return self

    @contextmanager
    def configured(self, configuration: Configuration) -> Iterator[Callable[..., Any]]:
        with as_it_is(with_keywords(registry.function_of(self.impl), configuration[KEYWORDS])) as function:
            yield function

    def probe(self, shape: CaseShape) -> CaseShape:
        """Every worker holds its float64 reference. The benchmark judges the winner at the full size."""
        length = min(shape.length, PROBE_LENGTH)
        short = shape.case.but(**{shape.case.SCALE: length})
        is_sound = not short.flaw() and registry.declaration_of(self.impl).allows(short)
        return CaseShape(short, length) if is_sound else shape

    def inputs(self, shape: CaseShape, device: torch.device) -> Inputs:
        return registry.load(self.operator).make_inputs(shape.case, device)

    def call(self, function: Callable[..., Any], inputs: Inputs) -> Any:
        with torch.no_grad():
            return registry.load(self.operator).call(function, inputs)

    def expected(self, inputs: Inputs) -> _Expected:
        untouched = storage.duplicate(inputs)
        return _Expected(registry.load(self.operator).expect(untouched), inputs, untouched)

    def fault(self, actual: Any, expected: _Expected) -> str | None:
        fault = expected.judge.judge(actual, registry.declaration_of(self.impl).tf32).fault
        storage.overwrite(expected.given, expected.untouched)  # for the next candidate
        return fault
