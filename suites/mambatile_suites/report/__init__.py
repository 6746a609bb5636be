"""Runs and verdicts, written for people. Reads files alone: no torch, no GPU."""

from pathlib import Path

from mambatile.runtime.atomic import write_text
from mambatile_suites.core.status import Status
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.verdict import Verdict
from mambatile_suites.report import junit, markdown, page
from mambatile_suites.report.history import History
from mambatile_suites.report.terminal import print_verdict


def report_paths(folder: Path) -> list[Path]:
    return [folder / name for name in ("report.html", "report.md", "junit.xml")]


def write_reports(run: Run, verdict: Verdict, folder: Path, history: History | None = None) -> list[Path]:
    texts = [page.render(run, verdict, history), markdown.render(run, verdict), junit.render(run, verdict)]
    for path, text in zip(report_paths(folder), texts, strict=True):
        write_text(path, text)
    return report_paths(folder)


def publish(run: Run, verdict: Verdict, folder: Path, verbose: bool, history: History | None = None) -> Status:
    """Write the reports, print the verdict, and return its status."""
    print(f"Wrote {', '.join(map(str, write_reports(run, verdict, folder, history)))}")
    print_verdict(run, verdict, verbose)
    return verdict.status
