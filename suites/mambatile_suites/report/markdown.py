"""The report for a pull request: the verdict and the worst of everything, at a bounded length."""

import re

from mambatile_suites.gate.findings import Finding
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.verdict import Verdict
from mambatile_suites.gate.wording import counted, one_line
from mambatile_suites.report import speed, tables

MOST_FINDINGS = 5
MOST_LINES = 10
LONGEST_TEXT = 300


def render(run: Run, verdict: Verdict) -> str:
    blocks = [f"### {escape(verdict.headline)}", f"Run: {escape(tables.origin(run))}"]
    if verdict.base:
        blocks.append(f"Baseline: {escape(tables.origin(verdict.base))}")
    if verdict.accept_command:
        blocks += ["To gate speed, review this run, then:", _code([verdict.accept_command])]
    for finding in verdict.findings[:MOST_FINDINGS]:
        blocks += _finding(finding)
    if (more := len(verdict.findings) - MOST_FINDINGS) > 0:
        blocks.append(f"{counted(more, 'more finding')}: the HTML report has them all.")
    blocks += _table("Worst changes", tables.changed_times(tables.worst_first(verdict)))
    blocks += _list("Speed", [str(each) for each in speed.speedups(run)])
    blocks += _list("Stages", [f"{step.name}: {step.summary}" for step in run.header.steps])
    blocks += _list("Notes", verdict.notes + speed.caveats(run))
    blocks += _table("What differs from the baseline", tables.differences(verdict))
    blocks += _list("Not measured", [f"{why} ({counted(len(cases), 'case')})" for why, cases in tables.gaps(run)])
    return "\n\n".join([*blocks, *[literal(tables.LEGEND)] * bool(run.measurements or verdict.findings)]) + "\n"


def escape(text: str) -> str:
    """Text that stays text within a line, and is not too long."""
    return literal(_clipped(text))


def literal(text: str) -> str:
    text = re.sub(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text).strip())
    # GitHub finds mentions, issue numbers and addresses after it has removed backslashes; a zero-width space stops it.
    return re.sub(r"[@#]|:(?=//)|www(?=\.)", "\\g<0>\u200b", text, flags=re.IGNORECASE)


def _clipped(text: str) -> str:
    return one_line(text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "...")


def _code(lines: list[str]) -> str:
    text = "\n".join(map(_clipped, lines))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _finding(finding: Finding) -> list[str]:
    lines = finding.details[:MOST_LINES] + ([finding.command] if finding.command else [])
    return [f"**{tables.label(finding.status)}:** {escape(finding.summary)}", *([_code(lines)] if lines else [])]


def _list(title: str, lines: list[str]) -> list[str]:
    # A name that opens an item could otherwise start a list or a rule of its own.
    items = ["- " + re.sub(r"^(\d*)([-+.)])", r"\1\\\2", escape(line)) for line in lines[:MOST_LINES]]
    return [f"#### {title}", "\n".join(items), *_rest(len(lines))] if lines else []


def grid(table: tables.Table, most: int | None = None) -> str:
    rule = ["---:" if to == "r" else "---" for to in table.align]
    rows = [table.columns, rule, *([escape(cell) for cell in row] for row in table.rows[:most])]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _table(title: str, table: tables.Table) -> list[str]:
    footnote = [escape(table.footnote)] * bool(table.footnote)
    return [f"#### {title}", grid(table, MOST_LINES), *footnote, *_rest(len(table.rows))] if table.rows else []


def _rest(count: int) -> list[str]:
    return [f"And {count - MOST_LINES} more in the HTML report."] if count > MOST_LINES else []
