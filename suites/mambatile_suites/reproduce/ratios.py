"""How many times as fast one implementation is as another, point by point and on the whole, with intervals."""

from collections.abc import Mapping
from dataclasses import dataclass

from mambatile_suites.gate.interval import Ratio, geometric_mean_of_ratios, ratio_of_medians
from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.timing import samples
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.report.speed import by_impl, speedup
from mambatile_suites.report.tables import NONE

Points = Mapping[Case, Measurement]


@dataclass(frozen=True)
class Gain:
    points: dict[Case, Ratio]  # never empty
    mean: Ratio  # geometric

    @property
    def lowest(self) -> Ratio:
        return min(self.points.values(), key=lambda ratio: ratio.value)

    @property
    def highest(self) -> Ratio:
        return max(self.points.values(), key=lambda ratio: ratio.value)

    @property
    def range(self) -> str:
        return f"{times(self.lowest)} to {times(self.highest)}"


def points_of(run: Run | None, impl: str) -> dict[Case, Measurement]:
    return {Case.parse(name): each for name, each in by_impl(run).get(impl, {}).items()} if run else {}


def gain(of: Points, over: Points) -> Gain | None:
    """Where both are right and were timed in one way. None if that is nowhere."""
    pairs = {case: (samples(over[case]), samples(each)) for case, each in of.items() if speedup(each, over.get(case))}
    if not pairs:
        return None
    points = {case: ratio_of_medians(*pair) for case, pair in pairs.items()}
    return Gain(points, geometric_mean_of_ratios(list(pairs.values())))


def gain_in(run: Run | None, impl: str, over: str) -> Gain | None:
    return gain(points_of(run, impl), points_of(run, over))


def times(ratio: Ratio | float | None) -> str:
    return NONE if ratio is None else f"{ratio.value if isinstance(ratio, Ratio) else ratio:.2f}x"


def with_interval(ratio: Ratio | None) -> str:
    return NONE if ratio is None else f"{times(ratio)} ({ratio.low:.3f}..{ratio.high:.3f})"
