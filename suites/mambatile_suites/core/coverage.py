"""`Coverage`: the cases that cross the shapes of real models with every dtype and option, and that pass every edge.

A kernel has a fast path for a model's shape and dtype, and that is where an option gets forgotten.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import covertable

from mambatile_suites.core.case import NamedCase

C = TypeVar("C", bound=NamedCase)


@dataclass(frozen=True, kw_only=True)
class Coverage(Generic[C]):
    """Every string is a part of a case's name."""

    kind: type[C]
    shapes: Sequence[str]
    factors: Sequence[Sequence[str]]  # what models vary: a case takes one part of each
    extras: Sequence[str]  # what leaves a fast path, and so would hide the factors: a case has one, added to `base`
    base: str
    edges: Sequence[str]  # whole cases: past the size at which a tile, a grid or a split ends, and thin otherwise
    mended: Callable[[C], C | None] | None = None  # moves a case with a flaw to a sound one; without it none has any

    @property
    def _dtypes(self) -> tuple[str, ...]:
        return self.kind.WORDS["dtype"]

    @cached_property
    def thorough(self) -> list[C]:
        """For each shape in each dtype, every pair of factors. Each extra on each shape, and in each dtype."""
        rows = {dtype: _pairwise(self.factors, dtype) for dtype in self._dtypes}
        crossed = ((shape, dtype, *row) for shape in self.shapes for dtype in self._dtypes for row in rows[dtype])
        return self._cases([*crossed, *self._with_extras(len(self.shapes))])

    @cached_property
    def brief(self) -> list[C]:
        """Every pair among shapes, dtypes and factors, and each extra once."""
        return self._cases([*_pairwise([self.shapes, self._dtypes, *self.factors], ""), *self._with_extras(1)])

    def _with_extras(self, times: int) -> Iterator[Sequence[str]]:
        for (index, extra), turn in itertools.product(enumerate(self.extras), range(times)):
            has_dtype = not set(self._dtypes).isdisjoint(extra.split("-"))
            dtype = "" if has_dtype else self._dtypes[(index + turn) % len(self._dtypes)]
            yield self.shapes[(index + turn) % len(self.shapes)], dtype, self.base, extra

    def _cases(self, rows: Iterable[Sequence[str]]) -> list[C]:
        names = ("-".join(filter(None, row)) for row in [*([edge] for edge in self.edges), *rows])  # the slowest first
        seeded = [f"{name}-s{seed}" for seed, name in enumerate(names)]
        if self.mended:
            return list(filter(None, map(self.mended, map(self.kind.spelled, seeded))))
        return list(map(self.kind.parse, seeded))


def _pairwise(factors: Sequence[Sequence[str]], salt: str) -> list[list[str]]:
    """Return a covering array of strength 2."""
    if len(factors) == 1:
        return [[part] for part in factors[0]]
    rows: list[list[str]] = covertable.make([list(parts) for parts in factors], salt=salt)
    return rows
