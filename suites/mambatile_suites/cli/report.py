"""`mambatile report`: write a run's HTML, Markdown and JUnit reports."""

from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.gate.baselines import find_baseline
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import DEFAULT_RUN, read_run
from mambatile_suites.gate.verdict import accept_command, judge, restrict
from mambatile_suites.report import write_reports
from mambatile_suites.report.history import read_history
from mambatile_suites.report.terminal import print_verdict
from mambatile_suites.status import Status


def command(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="The run file to report on.")] = DEFAULT_RUN,
    base: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The run to compare with.", show_default="the stored baseline, if any"),
    ] = None,
    history: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder of earlier run files to chart.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")] = DEFAULT_RUN.parent,
    threshold: Threshold = DEFAULT_THRESHOLD,
) -> Status:
    """Write report.html, report.md and junit.xml for a run, and exit with its verdict."""
    share = parse_threshold(threshold)
    run = read_run(path)
    verdict = judge(run, read_run(base) if base else _stored_baseline(run), share, accept=accept_command(path))
    written = write_reports(run, verdict, out, read_history(history, run) if history else None)
    print_verdict(run, verdict)
    print(f"Wrote {', '.join(map(str, written))}")
    return verdict.status


def _stored_baseline(run: Run) -> Run | None:
    header = run.header
    path = find_baseline(None, header.device.name, header.stack.name, header.grid) if header.planned else None
    return restrict(read_run(path), header.planned) if path else None
