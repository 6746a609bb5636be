"""The geometry of the page's charts. The template turns it into SVG."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.rows import Row
from mambatile_suites.report.speed import by_impl, speedup

LEFT, RIGHT, TOP, BOTTOM = 48, 386, 10, 190  # the plot within a view box of 400 by 216
MOST_LABELS = 6


@dataclass(frozen=True)
class Series:
    name: str
    style: int  # picks a marker and a dash as well as a colour
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """In the view box's coordinates."""

    title: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    level: float  # the line that means "no difference"
    down: Callable[[float], float]  # places any other value


@dataclass(frozen=True)
class Curves:
    caption: str
    charts: list[Chart]


def line_chart(
    title: str, series: list[Series], labels: dict[float, str], level: float, unit: str, span: tuple[float, ...] = ()
) -> Chart:
    """`labels` names every x. The y axis covers the points, `level` and `span`."""
    values = [level, *span, *(y for each in series for _, y in each.points)]
    ticks = _round_ticks(min(values), max(values))
    xs = sorted(labels)

    def across(x: float) -> float:
        share = (x - xs[0]) / (xs[-1] - xs[0]) if len(xs) > 1 else 0.5
        return round(LEFT + 8 + (RIGHT - LEFT - 16) * share, 1)

    def down(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    x_ticks: list[tuple[float, str]] = []
    for x in xs:
        if not x_ticks or across(x) - x_ticks[-1][0] >= (RIGHT - LEFT) / MOST_LABELS:
            x_ticks.append((across(x), labels[x]))
    placed = [
        Series(each.name, each.style, [(across(x), down(y)) for x, y in sorted(each.points)])
        for each in series
        if each.points
    ]
    return Chart(title, placed, x_ticks, [(down(y), f"{y:g}{unit}") for y in ticks], down(level), down)


def _round_ticks(low: float, high: float) -> list[float]:
    rough = max(high - low, 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def curves(run: Run, styles: dict[str, int], rows: list[Row]) -> Curves:
    """Chart speed-up over a peer or, with nothing to compare, throughput, for each family with several lengths.

    A family with a slower case is always charted, with the baseline's times beside this run's.
    """
    measured = by_impl(run)
    slower = {(row.impl, row.new.details.family) for row in rows if row.gated and row.outcome == "slower"}
    reference = next((impl for impl in ("mamba_ssm", *reversed(measured)) if impl in measured), "")
    alone = len(measured) < 2 or any(impl == reference for impl, _ in slower)

    def height(each: Measurement) -> float | None:
        if alone:
            return each.details.floor_bytes / median(each.seconds) / 1e9
        return None if each.impl == reference else speedup(each, measured[reference].get(each.case))

    families: dict[str, dict[str, list[tuple[float, float]]]] = {}
    before = [
        (f"{row.impl} in the baseline", replace(row.new, seconds=row.base.seconds))
        for row in rows
        if row.base and (row.impl, row.new.details.family) in slower
    ]
    styles = styles | {name: len(styles) + index for index, name in enumerate(dict(before))}
    for name, each in [*((each.impl, each) for each in run.measurements), *before]:
        if each.details.length > 0 and (y := height(each)) is not None:
            family = families.setdefault(each.details.family, {})
            family.setdefault(name, []).append((math.log2(each.details.length), y))
    # One scale for all, so that charts side by side can be compared by eye.
    span = tuple(y for family in families.values() for points in family.values() for _, y in points)
    charts = []
    for name, family in families.items():
        labels = {x: tokens(round(2**x)) for points in family.values() for x, _ in points}
        if len(labels) > 1 or any(name == each for _, each in slower):
            series = [Series(impl, styles[impl], points) for impl, points in family.items()]
            charts.append(line_chart(name, series, labels, 0 if alone else 1, "" if alone else "x", span))
    what = "GB/s of inputs and outputs" if alone else f"Speed-up over {reference} (the line at 1x)"
    return Curves(f"{what} by sequence length; by batch for the step, and rows for the norm. Higher is faster.", charts)


def tokens(count: int) -> str:
    return f"{count // 1024}k" if count % 1024 == 0 else str(count)
