"""`Operator`: what is right, and on which cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from mambatile_reference.peers import MAMBA_SSM
from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.case import DEFAULT, NamedCase
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.gradients import Harness
from mambatile_suites.core.implementation import Function, Implementation, Role
from mambatile_suites.core.inputs import Inputs

C = TypeVar("C", bound=NamedCase)


class CallError(Exception):
    """The implementation raised, or returned what cannot be used. Its fault, and not that of the code around it."""


class Judge(Protocol):
    """What one call should return, from the float64 reference."""

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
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
    is_deterministic: bool = True  # whether it is declared to give the same bits again


Property = Callable[[Trial[C]], Judgement | None]  # None where it does not apply to the case


class Tuning(NamedTuple):
    """How an operator's cases map to the shapes of its implementations' tuning spaces."""

    shape_of: Callable[[Any], Any]
    resized: Callable[[Any, Any], Any]  # a case with the sizes of another shape, such as a space's probe


def _by_keyword(function: Function, inputs: Inputs) -> Any:
    return function(**inputs)


@dataclass(frozen=True, kw_only=True)
class Operator(Generic[C]):
    function: Function  # has the signature that implementations have; its name is for messages
    case: type[C]
    make_inputs: Callable[[C, torch.device], Inputs]
    expect: Callable[[Inputs], Judge]  # given inputs that no call has touched
    drawn: Callable[[], SearchStrategy[C]]
    fixed: Sequence[C]  # in every run
    coverage: Coverage[C] | None = None  # likewise, and each gets one call
    large: Sequence[C] = ()  # in every run on a GPU
    implementations: Sequence[Implementation] = ()
    grids: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the names of the cases to benchmark
    default_grids: tuple[str, str]  # the two of those that `run` times: on a GPU, and on a CPU
    compiled: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for the compile check: backends, by case
    tuning: Tuning | None = None
    # What a run must reach, by name. The report counts these, and each dtype and option.
    features: Mapping[str, Callable[[C], bool]] = field(default_factory=dict)
    # Besides those of every operator: inputs stay unchanged, and repeated calls give the same bits.
    properties: Mapping[str, Property[C]] = field(default_factory=dict)
    # Our own kernels are held to these too. Of any other implementation the check only says whether it has each.
    traits: Mapping[str, Property[C]] = field(default_factory=dict)
    # What our own kernels promise beyond that, and no other implementation is held to. Each returns a fault, if any.
    conventions: Sequence[Callable[[Inputs, Any], str | None]] = ()
    writes: tuple[str, ...] = ()  # the arguments that it updates in place
    # The inputs, cotangents too, whose signs change between samples. By default the first that has both signs.
    activations: tuple[str, ...] = ()
    call: Callable[[Function, Inputs], Any] = _by_keyword  # is timed; returns what is judged, written arguments too
    floor_bytes: Callable[[C, Inputs], int] | None = None  # what a call must move, if not each input and result once
    has_every_property: Callable[[C], bool] = lambda case: True  # whether each of them applies to a case
    triton_blocks: Callable[[C], int] = lambda case: 1  # roughly how many Triton's interpreter would run
    for_tritons_interpreter: Callable[[Inputs], Inputs] = lambda inputs: inputs  # cheaper ones with the same result
    extends: str | None = None  # the operator for which a function is taken if its signature fits both
    gradients: "Operator[Any] | None" = None  # its mode that runs a backward pass too
    harness: Harness[Any] | None = None  # of that mode

    @property
    def is_gradients(self) -> bool:
        return self.harness is not None

    def with_gradients(self, harness: Harness[Any], **changes: Any) -> "Operator[C]":
        """Return this with a gradient mode, which has these fields of its own and inherits the rest."""
        return replace(self, gradients=replace(self, call=harness.differentiate, harness=harness, **changes))

    @property
    def modes(self) -> "list[Operator[Any]]":
        return [self, self.gradients] if self.gradients else [self]

    @property
    def peers(self) -> list[str]:
        return [each.name for each in self.implementations if each.role is Role.PEER]

    @property
    def is_compared_with_triton(self) -> bool:
        """Whether mamba_ssm computes it by itself, on any device."""
        return any(each.name == MAMBA_SSM.name and not each.companion for each in self.implementations)

    def covering(self, brief: bool = False) -> list[C]:
        if self.coverage is None:
            return []
        return self.coverage.brief if brief else self.coverage.thorough

    def shape_of(self, case: C) -> Any:
        """Return a case as its implementations' tuning spaces know it."""
        assert self.tuning
        return self.tuning.shape_of(case)

    def reached_by(self, case: C) -> set[str]:
        """Return the features, the options and the words, such as its dtype, that a case has."""
        words = {getattr(case, field) for field in self.case.WORDS}
        return {*case.options, *words, *(name for name, has in self.features.items() if has(case))}

    @property
    def name(self) -> str:
        return self.case.PREFIX or DEFAULT


@st.composite
def option_sets(draw: st.DrawFn, kind: type[NamedCase]) -> frozenset[str]:
    """Each option on or off, and at most one of those that exclude each other. Half of the sets mix no dtypes."""
    bound = {option for rivals in kind.EXCLUSIVE for option in rivals}
    choices = [*kind.EXCLUSIVE, *((option,) for option in kind.OPTIONS if option not in bound)]
    absent = {rivals: len(rivals) if rivals == tuple(kind.MIXES) else 1 for rivals in choices}
    return frozenset(draw(st.sampled_from([""] * absent[rivals] + [*rivals])) for rivals in choices) - {""}
