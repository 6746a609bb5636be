"""Which cases the main job checks on a GPU, where its time goes into compiling.

cuTile compiles a kernel anew for each dtype, option, tile size and alignment, in 1 to 25 s. So the budget is a number
of distinct kernels. They are counted by recording each case's launches on meta tensors, which needs no clock: the same
code, seed and GPU give the same cases.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from mambatile.runtime.launch import Gpu, Launch
from mambatile_suites.check.examine import Depth
from mambatile_suites.check.plan import Visit
from mambatile_suites.check.subject import Subject
from mambatile_suites.core import registry
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import BACKENDS, CUTE, CUTILE, OURS, TORCH
from mambatile_suites.core.recording import record

KERNEL_BUDGET = 830  # over all operators and backends
FIRST_DRAWS = 4
LEAST_CALLS = 3
FIRST_CASES = 10  # that everyone gets before shares count
TRITON_CASES = 4  # for each operator
Kernels = frozenset[Hashable]


def kernels_of(subject: Subject, case: NamedCase, gpu: Gpu) -> Kernels:
    """Return the cubins that one of our backends needs for a case, under the built-in policy."""
    from mambatile.runtime.export import cubin_key

    launches: list[Launch] = []
    with suppress(Exception):  # the check itself meets this again, and reports it
        record(case, BACKENDS[subject.impl], gpu, launches)
    return frozenset(map(cubin_key, launches))


@dataclass
class _Candidates:
    """One subject's planned visits, and those of them that were chosen."""

    subject: Subject
    needs: dict[Visit, Kernels]
    compiled: set[Hashable]  # by all subjects together
    chosen: dict[Visit, int] = field(default_factory=dict)  # with the number of kernels that each added

    def cost(self, visit: Visit) -> int:
        return len(self.needs[visit] - self.compiled)

    def take(self, visit: Visit) -> None:
        self.chosen.setdefault(visit, self.cost(visit))
        self.compiled.update(self.needs[visit])

    def rank(self) -> tuple[bool, float]:
        return len(self.chosen) >= FIRST_CASES, self._share_used()

    def _share_used(self) -> float:
        """A subject's share goes by its fixed cases and the kernels of one call. One kind of kernels gets half."""
        weight = max(sum(not visit.optional for visit in self.needs), self._least_weight)
        return sum(self.chosen.values()) / max(weight * (2 if self.subject.impl in (OURS, CUTILE) else 1), 1)

    @cached_property
    def _least_weight(self) -> int:
        return LEAST_CALLS * max(map(len, self.needs.values()), default=0)

    def by_value(self) -> Iterator[Visit]:
        """Yield a few drawn cases, then the fixed ones that reach most features for their cost, then the rest."""
        drawn = [visit for visit in self.needs if visit.optional and not visit.covering]
        fixed = [visit for visit in self.needs if visit not in drawn]
        yield from drawn[: FIRST_DRAWS * (self.subject.impl == OURS)]
        operator = registry.load(self.subject.operator)
        reaches = {visit: operator.reached_by(visit.case) for visit in fixed}
        lacking = set().union(*reaches.values()).difference(*(operator.reached_by(each.case) for each in self.chosen))
        while lacking:
            best = max(reaches, key=lambda visit: len(reaches[visit] & lacking) / (1 + self.cost(visit)))
            lacking -= reaches[best]
            yield best
        yield from filter(None, itertools.chain(*itertools.zip_longest(drawn, fixed)))


def within_budget(
    plans: dict[Subject, list[Visit]], kept: Sequence[NamedCase], gpu: Gpu, budget: int = KERNEL_BUDGET
) -> dict[Subject, list[Visit]]:
    """Choose from each plan.

    `mambatile` gets the kept and the large cases, and the Hopper kernel those that reach its configurations. Then
    whoever has used least of its share takes its next case, if that fits. A case that needs no new kernel always does.
    """
    compiled: set[Hashable] = set()
    everyone = [
        _Candidates(subject, {visit: kernels_of(subject, visit.case, gpu) for visit in visits}, compiled)
        for subject, visits in plans.items()
        if subject.impl != TORCH
    ]
    for each in (each for each in everyone if each.subject.impl == OURS):
        for visit in (visit for visit in each.needs if visit.memory or visit.case in kept):
            each.take(visit)
    for each in (each for each in everyone if each.subject.impl == CUTE):
        own = next(one.cases for one in registry.load(each.subject.operator).implementations if one.name == CUTE)
        for visit in (visit for visit in each.needs if visit.case in own):
            each.take(visit)
    queues = {index: each.by_value() for index, each in enumerate(everyone)}
    while queues:
        index = min(queues, key=lambda index: everyone[index].rank())
        if (offered := next(queues[index], None)) is None:
            del queues[index]
        elif len(compiled) + everyone[index].cost(offered) <= budget:
            everyone[index].take(offered)
    for each in everyone:
        for visit in (visit for visit in each.needs if not each.cost(visit)):
            each.take(visit)

    chosen = {each.subject: _thinned(each) for each in everyone}
    # The PyTorch backend compiles nothing. The large cases aim at a kernel's 32-bit offsets and its grid's limits.
    return {
        subject: chosen.get(subject, [each._replace(with_triton=False) for each in visits if not each.memory])
        for subject, visits in plans.items()
    }


def _thinned(candidates: _Candidates) -> list[Visit]:
    """Return the chosen visits in their planned order, with Triton and every property on only a few.

    Both compile kernels that are not counted: Triton's own, and ours for the shapes of a cut or a lone sequence.
    """
    visits, is_ours = (
        [visit for visit in candidates.needs if visit in candidates.chosen],
        candidates.subject.impl == OURS,
    )
    comparable = [visit for visit in visits if visit.with_triton and is_ours]
    compared = {comparable[index * len(comparable) // TRITON_CASES] for index in range(TRITON_CASES) if comparable}
    small = [visit for visit in visits if not visit.memory and visit.depth == Depth.FULL]
    has_every_property = registry.load(candidates.subject.operator).has_every_property
    full = small[:1] + [visit for visit in small if is_ours and has_every_property(visit.case)][:1]
    return [
        visit._replace(
            with_triton=visit in compared,
            depth=Depth.FULL if visit in full else Depth.SAME_SHAPE,
            kernels=candidates.chosen[visit],
        )
        for visit in visits
    ]
