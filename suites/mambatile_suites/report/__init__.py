"""Runs and verdicts, written for people. Reads files alone: no torch, no GPU."""

from pathlib import Path

from mambatile.runtime.atomic import write_text
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.verdict import Verdict
from mambatile_suites.report import junit, markdown, page
from mambatile_suites.report.history import History


def write_reports(run: Run, verdict: Verdict, folder: Path, history: History | None = None) -> list[Path]:
    texts = {
        folder / "report.html": page.render(run, verdict, history),
        folder / "report.md": markdown.render(run, verdict),
        folder / "junit.xml": junit.render(run, verdict),
    }
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)
