"""What the suites must know of an operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from hypothesis.strategies import SearchStrategy

from mambatile_suites.cases.draws import Inputs
from mambatile_suites.cases.names import NamedCase
from mambatile_suites.equivalence.bounds import Outcome

C = TypeVar("C", bound=NamedCase)
Function = Callable[..., Any]


class CallError(Exception):
    """The implementation raised, or returned what cannot be used. Its fault, and not that of the code around it."""


class NoGradientsError(NotImplementedError):
    """Autograd cannot go through the function, which has not said so itself."""


class Judge(Protocol):
    """What one call should return, from the float64 reference."""

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Outcome:
        """Hold a result to the reference's, or to `other`, a result that has passed, under `widen` times the bounds."""


@dataclass(frozen=True)
class Trial(Generic[C]):
    """A call whose result was right, for a property to build on."""

    case: C
    inputs: Inputs  # not to be changed
    result: Any
    expectation: Any
    tf32: bool
    call: Callable[[Inputs], Any]  # the implementation
    supports: Callable[[C], bool]  # whether it is declared to take such a case
    copy: Callable[[], Inputs]  # the inputs in new memory, to be changed
    using: Callable[[Callable[[Function], Any]], Any]  # hands the implementation to other code than `Operator.call`


Property = Callable[[Trial[C]], Outcome | None]  # None where it does not apply to the case


def _by_keyword(function: Function, inputs: Inputs) -> Any:
    return function(**inputs)


@dataclass(frozen=True, kw_only=True)
class Operator(Generic[C]):
    function: str  # its name in `mambatile`
    case: type[C]
    make_inputs: Callable[[C, torch.device], Inputs]
    expect: Callable[[Inputs], Judge]  # given inputs that no call has touched
    fixed: Sequence[C]  # in every run
    drawn: Callable[[], SearchStrategy[C]]
    large: Sequence[C] = ()  # in every run on a GPU
    benchmarked: Sequence[C] = ()  # the grid that has the operator's name. The scan's grids are in `cases.grids`.
    compiled: Sequence[C] = ()  # by the compile check. The scan's are in `compilation.targets`.
    # What a run must reach, by name. The report counts these, and each dtype and option.
    features: Mapping[str, Callable[[C], bool]] = field(default_factory=dict)
    # Besides those of every operator: inputs stay unchanged, and repeated calls give the same bits.
    properties: Mapping[str, Property[C]] = field(default_factory=dict)
    writes: tuple[str, ...] = ()  # the arguments that it updates in place
    call: Callable[[Function, Inputs], Any] = _by_keyword  # returns all that is judged, what was written included
    work: Callable[[Function, Inputs], Any] = _by_keyword  # the part of that which is timed and compiled
    # By `--impl` name. The scan's peers have configurations, and are set up in `implementations`.
    peers: Mapping[str, Function] = field(default_factory=dict)

    def fresh(self, inputs: Inputs) -> Inputs:
        """With copies of what a call would change."""
        return inputs | {name: inputs[name].clone() for name in self.writes}

    def reached_by(self, case: C) -> set[str]:
        """Return the features, the options and the words, such as its dtype, that a case has."""
        words = {getattr(case, field) for field in self.case.WORDS}
        return {*case.options, *words, *(name for name, has in self.features.items() if has(case))}

    @property
    def name(self) -> str:
        return self.case.PREFIX or "scan"
