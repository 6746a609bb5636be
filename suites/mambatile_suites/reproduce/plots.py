"""Speed-up against length, a panel for each dstate, as an SVG file that stands alone in light and dark."""

import math
from collections.abc import Mapping

from mambatile_suites.core.claim import ANNOUNCED
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.report import charts, page
from mambatile_suites.reproduce.document import Plot


def speedup_plot(name: str, title: str, curves: Mapping[str, Mapping[Case, float]]) -> list[Plot]:
    """Nothing where no dstate has two lengths."""
    cases = {case for curve in curves.values() for case in curve}
    span = (ANNOUNCED.high, *(value for curve in curves.values() for value in curve.values()))
    panels = []
    for dstate in sorted({case.dstate for case in cases}):
        labels = {math.log2(case.length): charts.tokens(case.length) for case in cases if case.dstate == dstate}
        series = [
            charts.Series(label, style, [(math.log2(at.length), y) for at, y in curve.items() if at.dstate == dstate])
            for style, (label, curve) in enumerate(curves.items())
        ]
        if len(labels) > 1:
            panels.append(charts.line_chart(f"dstate {dstate}", series, labels, 1, "x", span))
    template = page.environment().get_template("speedups.svg")
    svg = template.render(title=title, panels=panels, names=list(curves), claim=ANNOUNCED)
    return [Plot(name, title, svg + "\n")] if panels else []
