"""A verdict for the terminal. It ends with the headline, and after that a failure's cause and its replay command."""

import textwrap

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from mambatile_suites.core.status import Status
from mambatile_suites.gate.findings import Finding
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.verdict import Verdict
from mambatile_suites.gate.wording import listed, one_line
from mambatile_suites.report import speed, tables

MOST_LINES = 5  # of a list, unless every line is asked for
STYLES = {Status.PASSED: "green", Status.FAILED: "red", Status.CANNOT_JUDGE: "yellow", Status.NOISY: "yellow"}
OUTCOME_STYLES = {"slower": "red", "wrong": "red", "inconclusive": "yellow", "faster": "green"}


class Page:
    """Lays text out itself, because rich's tables and wrapping would cut a long case name in two."""

    def __init__(self, verbose: bool) -> None:
        self.most = None if verbose else MOST_LINES
        self.console = Console(highlight=False)
        self.text = Text()

    def line(self, text: str = "", style: str = "") -> None:
        encoding = self.console.encoding
        if not encoding.startswith("utf"):
            text = text.replace("µ", "u").encode(encoding, "replace").decode(encoding)
        self.text.append(one_line(text).rstrip() + "\n", style)

    def prose(self, text: str, style: str = "", indent: str = "") -> None:
        wrapper = textwrap.TextWrapper(max(self.console.width, 40), break_long_words=False, break_on_hyphens=False)
        wrapper.initial_indent, wrapper.subsequent_indent = indent, indent + "  "
        for line in wrapper.wrap(text):
            self.line(line, style)

    def section(self, title: str, lines: list[str]) -> None:
        if lines:
            self.prose(title, "bold")
            for line in lines[: self.most]:
                self.prose(line, indent="  ")
            if self.most and len(lines) > self.most:
                self.line(f"  and {len(lines) - self.most} more, in the report and with --verbose")

    def table(self, table: tables.Table) -> None:
        self.line()
        self.prose(table.title, "bold")
        widths = [max(map(cell_len, column)) for column in zip(table.columns, *table.rows, strict=True)]
        gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= self.console.width else " "
        for row in (table.columns, *table.rows):
            pads = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
            cells = (
                pad + cell if to == "r" else cell + pad for cell, pad, to in zip(row, pads, table.align, strict=True)
            )
            self.line(gap.join(cells), "dim" if row is table.columns else OUTCOME_STYLES.get(row[1], ""))
        self.prose(table.footnote)

    def show(self) -> None:
        self.console.print(self.text, soft_wrap=True, end="")


def print_times(run: Run) -> None:
    page = Page(verbose=True)
    for table in tables.speed_tables(run, speed.speedups(run)):
        page.table(table)
    page.line()
    page.show()


def print_verdict(run: Run, verdict: Verdict, verbose: bool) -> None:
    page = Page(verbose)
    page.prose(f"Run: {tables.origin(run)}")
    if verdict.base:
        page.prose(f"Baseline: {tables.origin(verdict.base)}")
    if verbose:
        _everything(page, run, verdict)
    else:
        page.section("Speed", [str(each) for each in speed.speedups(run)])
    page.section("Not measured", [f"{why} ({listed(cases, 2)})" for why, cases in tables.gaps(run)])
    page.section("Notes", verdict.notes + speed.caveats(run))

    cause = None if verdict.status == Status.PASSED else verdict.findings[0]
    others = [finding for finding in verdict.findings if finding is not cause]
    if verbose:
        for finding in others:
            page.prose(_title(finding), "" if finding.status == Status.PASSED else STYLES[finding.status])
            _explain(page, finding)
    else:
        page.section("Other findings", list(map(_title, others)))
    page.line()
    page.prose(verdict.headline, f"bold {STYLES[verdict.status]}")
    if cause:
        _explain(page, cause)
    if verdict.accept_command:
        page.line("To gate speed, review this run, then:")
        page.line(f"  {verdict.accept_command}")
    page.show()


def _everything(page: Page, run: Run, verdict: Verdict) -> None:
    for table in tables.speed_tables(run, speed.speedups(run)):
        page.table(table)
    rows = tables.worst_first(verdict)
    for impl in dict.fromkeys(row.impl for row in rows):
        full = tables.changed_times([row for row in rows if row.impl == impl])
        title = f"{impl} against the baseline" + ("" if impl in run.header.gated else " (not gated; only what moved)")
        cells = [
            [case, outcome.partition(",")[0], change, interval] for case, outcome, change, interval, *_ in full.rows
        ]
        page.table(tables.Table(title, full.columns[:4], full.align[:4], cells, full.footnote))
    page.line()
    page.section("Stages", [f"{step.name}: {step.summary}" for step in run.header.steps])
    page.section("What differs from the baseline", [f"{c.name}: {c.before} -> {c.after}" for c in verdict.changes])


def _title(finding: Finding) -> str:
    return f"[{tables.label(finding.status).lower()}] {finding.summary}"


def _explain(page: Page, finding: Finding) -> None:
    for line in finding.details:
        page.prose(line, indent="  ")
    if finding.command:
        page.line(f"  Replay: {finding.command}")
