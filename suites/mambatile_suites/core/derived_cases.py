"""The cases of an operator that gives only the values of its sizes, its dtypes and its options."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from mambatile_suites.core import views
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.supports import Supports

Sizes = dict[str, int]
VIEWS = (*views.BY_OPTION, "misaligned")
LAUNCHES = ("stream", "graph")
# The most that the sizes multiply to: in the check, in a benchmark on a CPU, and in one on a GPU that names no model.
CHECKED, SMOKE, TIMED = 2**19, 2**17, 2**27


@dataclass(frozen=True)
class DerivedCases:
    kind: type[NamedCase]
    sizes: Mapping[str, Sequence[int]]  # each in rising order
    options: Sequence[str]  # the operator's own
    models: Sequence[Sizes]

    def fixed(self) -> list[NamedCase]:
        """The least case, and at ragged and at whole sizes: each dtype, each option alone, all together, and views."""
        ragged, whole = (self._within(self._near(target), CHECKED) for target in (37, 64))
        words = [(), *((option,) for option in self.options), self.options]
        plain: list[tuple[Sizes, str, Sequence[str]]] = [(self._near(1), self._dtypes[0], ())]
        plain += [(sizes, dtype, each) for sizes in (ragged, whole) for dtype in self._dtypes for each in words]
        viewed = [(ragged, self._dtypes[turn % len(self._dtypes)], (view,)) for turn, view in enumerate(VIEWS)]
        return self._sound([self._case(*each, seed) for seed, each in enumerate([*plain, *viewed])])

    def coverage(self) -> Coverage[NamedCase]:
        scale = self.kind.SCALE
        lengths = [f"{scale}{length}" for length in dict.fromkeys(self._nearest(scale, each) for each in (1, 8, 67))]
        models = self.models or [self._within(self._near(128), CHECKED // 8)]
        shapes = [{size: value for size, value in (self._near(2) | each).items() if size != scale} for each in models]
        edges = (self._near(2) | {size: value} for size in self.sizes for value in self._edges(size))
        return Coverage(
            kind=self.kind,
            shapes=list(map(_spelled, shapes)),
            factors=[lengths, *(("", option) for option in self.options)],
            base=lengths[len(lengths) // 2],
            extras=VIEWS,
            edges=[f"{_spelled(each)}-{self._dtypes[turn % len(self._dtypes)]}" for turn, each in enumerate(edges)],
            mended=self._mended,
        )

    def large(self) -> list[NamedCase]:
        """For a GPU: a busy stream of its own, and a CUDA graph."""
        sizes = self._within(self._near(64), CHECKED)
        return self._sound([self._case(sizes, self._dtypes[0], (word,)) for word in LAUNCHES])

    def grid(self, on_gpu: bool) -> list[str]:
        """On a GPU, each model at a short, a middling and the greatest length. On a CPU, two small cases."""
        scale, largest = self.kind.SCALE, self._near(2**40)
        if on_gpu:
            shapes = [largest | each for each in self.models] or [self._within(largest, TIMED)]
        else:
            shapes = [self._within(self._near(256), SMOKE)]
        dtype = "fp32" if "fp32" in self._dtypes and not on_gpu else self._dtypes[0]
        parts = (256, 16, 1) if on_gpu else (4, 1)
        cases = [
            self._case(each | {scale: self._nearest(scale, each[scale] // part)}, dtype, ())
            for each in shapes
            for part in parts
        ]
        return [case.name for case in self._sound(cases)]

    def drawn(self) -> st.SearchStrategy[Any]:
        def values(size: str) -> st.SearchStrategy[int]:
            known = self.sizes[size]
            places = st.integers(0, len(known).bit_length()).flatmap(
                lambda n: st.integers(0, min(2**n, len(known)) - 1)
            )
            return places.map(known.__getitem__) | st.sampled_from(self._edges(size))

        def case(sizes: Sizes, dtype: str, view: str, is_on: list[bool], seed: int) -> NamedCase | None:
            words = [view, *(word for word, on in zip((*self.options, "misaligned"), is_on, strict=True) if on)]
            return self._mended(self._case(self._within(sizes, CHECKED), dtype, [*filter(None, words)], seed))

        return st.builds(
            case,
            st.fixed_dictionaries({size: values(size) for size in self.sizes}),
            st.sampled_from(self._dtypes),
            st.sampled_from(["", "", "", *views.BY_OPTION]),
            st.tuples(*[st.booleans()] * len(self.options), st.sampled_from([False, False, False, True])),
            st.integers(0, 999),
        ).filter(bool)

    @property
    def _dtypes(self) -> tuple[str, ...]:
        return self.kind.WORDS["dtype"]

    def _case(self, sizes: Sizes, dtype: str, options: Sequence[str], seed: int = 0) -> NamedCase:
        return self.kind(dtype=dtype, options=frozenset(options), seed=seed, **sizes)

    def _mended(self, case: NamedCase) -> NamedCase | None:
        return Supports(self._dtypes, self.sizes).fit(case) if case.flaw() else case

    def _sound(self, cases: Sequence[NamedCase]) -> list[NamedCase]:
        return list(dict.fromkeys(filter(None, map(self._mended, cases))))

    def _edges(self, size: str) -> list[int]:
        """Return the values at and just past each power of two, where tiles end, and the greatest."""
        known = self.sizes[size]
        powers = [2**power + past for power in range(4, known[-1].bit_length()) for past in (0, 1)]
        return sorted({known[-1], *(known[min(bisect.bisect_left(known, each), len(known) - 1)] for each in powers)})

    def _nearest(self, size: str, target: int) -> int:
        """Return the greatest value up to the target, or else the least."""
        return self.sizes[size][max(0, bisect.bisect_right(self.sizes[size], target) - 1)]

    def _near(self, target: int) -> Sizes:
        return {size: self._nearest(size, target) for size in self.sizes}

    def _within(self, sizes: Sizes, budget: int) -> Sizes:
        """Halve the largest size that can be halved, until their product is within the budget. Odd ones stay odd."""
        sizes = dict(sizes)
        while math.prod(sizes.values()) > budget:
            halves = {size: self._nearest(size, value // 2 | value % 2) for size, value in sizes.items()}
            if not (reducible := [size for size in sizes if halves[size] < sizes[size]]):
                break
            largest = max(reducible, key=sizes.__getitem__)
            sizes[largest] = halves[largest]
        return sizes


def _spelled(sizes: Sizes) -> str:
    return "-".join(f"{size}{value}" for size, value in sizes.items())
