"""`mambatile report`: write a run's HTML, Markdown and JUnit reports."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.cli.compare import THRESHOLD_HELP, parse_threshold
from mambatile_suites.core.replacing import replacing
from mambatile_suites.core.status import Status
from mambatile_suites.gate.baselines import Lookup
from mambatile_suites.gate.comparison import comparison_with, stored_comparison
from mambatile_suites.gate.runfile import DEFAULT_RUN, parse_run, read_document
from mambatile_suites.gate.verdict import accept_command
from mambatile_suites.report import publish, report_paths
from mambatile_suites.report.history import read_history


def command(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="The run file to report on.")] = DEFAULT_RUN,
    base: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The run to compare with.", show_default="the one that judged the run"),
    ] = None,
    history: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder of earlier run files to chart.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")] = DEFAULT_RUN.parent,
    threshold: Annotated[
        str | None, typer.Option(metavar="SHARE", help=THRESHOLD_HELP, show_default="the run's")
    ] = None,
    verbose: options.Verbose = False,
) -> Status:
    """Write report.html, report.md and junit.xml for a run, and exit with its verdict."""
    with replacing(*report_paths(out)):
        document = read_document(path)
        run, comparison = parse_run(document, path), stored_comparison(document, path)
        if threshold is not None:
            comparison = replace(comparison, threshold=parse_threshold(threshold))
        if base or comparison.base is None:
            comparison = comparison_with(Lookup(file=base).find(run.header, whole=bool(base)), comparison.threshold)
        verdict = comparison.judge(run, accept_command(path))
        return publish(run, verdict, out, verbose, read_history(history, run) if history else None)
