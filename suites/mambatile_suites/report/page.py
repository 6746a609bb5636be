"""The full report: one page that needs no other file, no script and no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from mambatile_suites.gate import wording
from mambatile_suites.gate.changes import provenance
from mambatile_suites.gate.drift import copy_bandwidth
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.verdict import Verdict
from mambatile_suites.report import charts, speed, tables
from mambatile_suites.report.history import History


def environment() -> Environment:
    templates = Environment(
        loader=PackageLoader("mambatile_suites.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.one_line(value) if type(value) is str else value,  # leaves our own markup alone
    )
    templates.globals |= {"tables": tables, "counted": wording.counted, "box": charts}
    return templates


def render(run: Run, verdict: Verdict, history: History | None) -> str:
    styles = {impl: index for index, impl in enumerate(speed.by_impl(run))}
    return (
        environment()
        .get_template("report.html")
        .render(
            run=run,
            verdict=verdict,
            speedups=speed.speedups(run),
            caveats=speed.caveats(run),
            bandwidth=copy_bandwidth(run),
            curves=charts.curves(run, styles, verdict.rows),
            history=history,
            trend=history.chart(styles) if history else None,
            facts=[[name, value] for name, value in provenance(run.header).items()],
        )
    )
