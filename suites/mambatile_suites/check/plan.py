"""Which cases a run has, in which order, and how closely each is examined."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import hypothesis
import torch
from hypothesis.internal.conjecture.providers import HypothesisProvider

from mambatile_reference.peers import MAMBA_SSM
from mambatile_suites.check.examine import LARGE_BYTES, Depth
from mambatile_suites.core import storage
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import Implementation
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.recording import meta_inputs

# The fixed and drawn cases of a default run, over all its operators. The time on a CPU follows this number.
CASE_BUDGET = 804
MOST_DRAWS, LEAST_DRAWS = 100, 20  # for one operator
# A new shape costs a GPU a compilation and an interpreter seconds. There, and among a default run's drawn
# cases, one in so many gets every property.
FULL_EVERY = 5
TRITON_EVERY = 4
# Triton's interpreter takes a quarter of a second for each batch row, head and chunk.
INTERPRETED_TRITON_CASES, INTERPRETED_TRITON_CHUNKS = 8, 4
PROBE_EVERY = 25
MEMORY_FACTOR = 5.5  # the inputs, a copy, two results, a workspace and a comparison, in units of the inputs
LEAST_MEMORY = 6 * 2**30  # for a large case's float64 reference


class Visit(NamedTuple):
    case: NamedCase
    depth: Depth = Depth.FULL
    with_triton: bool = False
    optional: bool = False  # left out once the implementation has failed
    memory: int = 0  # bytes of GPU memory, if it needs many
    covering: bool = False  # it is one of the operator's `Coverage`
    kernels: int = 0  # how many it is the first to compile, where they were counted


@dataclass(frozen=True)
class Planner:
    operator: Operator[Any]
    implementation: Implementation
    device: torch.device
    has_triton: bool

    def chosen(self, cases: Sequence[NamedCase]) -> list[Visit]:
        """The user's own, as they are."""
        return [
            self._visit(case, Depth.FULL, compare=self._chunks(case) <= 16 * INTERPRETED_TRITON_CHUNKS)
            for case in cases
        ]

    def default(
        self, kept: Sequence[NamedCase], drawn: Sequence[NamedCase], exhaustive: bool, brief: bool = False
    ) -> list[Visit]:
        """Plan the large, fixed, kept, drawn and covering cases. Unless `exhaustive`, a failure ends the last two."""
        on_gpu = self.device.type == "cuda"
        visits = {case: self._visit(case, Depth.SAME_SHAPE, compare=False) for case in self._fitted(self._large())}
        required = self._fitted([*self.operator.fixed, *kept, *(drawn if exhaustive else ())])
        comparisons = 0
        for index, case in enumerate(self._fitted([*required, *drawn])):
            if on_gpu:
                compare = index % TRITON_EVERY == 0
            else:
                compare = comparisons < INTERPRETED_TRITON_CASES and index % 2 == 1
                compare = compare and self._chunks(case) <= INTERPRETED_TRITON_CHUNKS
            comparisons += compare
            depth = Depth.FULL if case in kept or index % FULL_EVERY == 0 else self._usual_depth()
            is_optional = index >= len(required)
            if is_optional and not on_gpu and index % FULL_EVERY:
                depth = Depth.ONE_CALL
            visits.setdefault(case, self._visit(case, depth, compare)._replace(optional=is_optional))
        for case in self._fitted(self.operator.covering(brief)):
            visit = self._visit(case, Depth.SAME_SHAPE if on_gpu else Depth.ONE_CALL, compare=False)
            visits.setdefault(case, visit._replace(optional=not exhaustive, covering=True))
        return list(visits.values())

    def probes(self) -> list[NamedCase]:
        """Return a few cases that take a function down its plain path, and down its fast ones."""
        edges = len(self.operator.coverage.edges) if self.operator.coverage else 0
        return self._fitted([*self.operator.fixed[:1], *self.operator.covering()[edges::PROBE_EVERY]])

    def excluded(self) -> set[str]:
        """Return the dtypes and options that the declaration keeps out of every case."""
        cases = [*self.operator.fixed, *self.operator.covering(), *self._large()]
        return words_of(cases) - words_of(self._fitted(cases))

    def _large(self) -> Sequence[NamedCase]:
        return self.operator.large if self.device.type == "cuda" else ()

    def _fitted(self, cases: Sequence[NamedCase]) -> list[NamedCase]:
        return list(dict.fromkeys(filter(None, map(self.implementation.supports.fit, cases))))

    def _usual_depth(self) -> Depth:
        if self.device.type == "cuda":
            return Depth.SAME_SHAPE
        return Depth.ONE_CALL if self.implementation.interpreted else Depth.FULL

    def _visit(self, case: NamedCase, depth: Depth, compare: bool) -> Visit:
        size = storage.size_of(meta_inputs(case)) if self.device.type == "cuda" else 0
        # mamba_ssm reads out of bounds on some large cases, and would take the process with it.
        compare = compare and self.has_triton and size <= LARGE_BYTES and self.implementation.name != MAMBA_SSM.name
        return Visit(case, depth, compare, memory=max(int(MEMORY_FACTOR * size), LEAST_MEMORY) * (size > LARGE_BYTES))

    def _chunks(self, case: NamedCase) -> int:
        """Return roughly how many blocks Triton's interpreter would run."""
        return self.operator.triton_blocks(case) * (self.device.type != "cuda")


def words_of(cases: Iterable[NamedCase]) -> set[str]:
    return {word for case in cases for word in (case.dtype, *case.options)}


def default_draws(checked: Sequence[Operator[Any]]) -> int:
    """Return how many cases each operator draws: an even share of what their fixed cases leave of the budget."""
    share = (CASE_BUDGET - sum(len(operator.fixed) for operator in checked)) // len(checked)
    return max(LEAST_DRAWS, min(share, MOST_DRAWS))


def draw(operator: Operator[Any], count: int, seed: int) -> list[NamedCase]:
    """`count` different cases, the same ones for the same seed and release of Hypothesis."""
    drawn: dict[NamedCase, None] = {}
    for attempt in range(4):
        if len(drawn) < count:
            drawn |= dict.fromkeys(_examples(operator, count - len(drawn) + count // 4 + 8, 4 * seed + attempt))
    # Hypothesis starts with the simplest, and follows a case with variations of it, which mostly share its seed.
    # Only the first `count` are kept, so those are to be unrelated.
    relatives: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
    shuffled = random.Random(seed).sample(list(drawn), len(drawn))
    return sorted(shuffled, key=lambda case: next(relatives[case.seed]))[:count]


def _examples(operator: Operator[Any], count: int, seed: int) -> Iterator[NamedCase]:
    found: list[NamedCase] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(operator.drawn())
    def note(case: NamedCase) -> None:
        found.append(case)

    # Hypothesis mixes in the constants of each imported module outside site-packages, and has no setting against it.
    # A seed's cases would then change with the user's kernel, with any commit, and between a checkout and a wheel.
    with mock.patch.object(HypothesisProvider, "_maybe_draw_constant", return_value=None, create=True):
        note()
    return iter(found)
