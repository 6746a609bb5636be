"""Showing the verdicts: a table for each case, then what changed, then the log of each failure."""

import sys
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mambatile_suites.core.status import Status
from mambatile_suites.kernel_checks.compilation.build import Failed
from mambatile_suites.kernel_checks.compilation.judge import STATUS, Verdict, counted
from mambatile_suites.kernel_checks.compilation.resources import Resources

LOG_WIDTH = 140  # where there is no terminal to fit
LOG_LINES = 12
STYLES = {Status.PASSED: "", Status.FAILED: "bold red", Status.CANNOT_JUDGE: "bold yellow"}
NUMBERS = ("registers", "spill B", "shared B")


def show_table(verdicts: list[Verdict]) -> None:
    console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH, markup=False, highlight=False)
    ordered = sorted(verdicts, key=lambda verdict: (verdict.row.case, verdict.row.kernel, verdict.row.arch))
    for case, members in groupby(ordered, lambda verdict: verdict.row.case):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in ("kernel", "target", *NUMBERS, "tensor cores", "bulk copies", "verdict"):
            table.add_column(heading, justify="right" if heading in NUMBERS else "left", overflow="fold")
        for verdict in members:
            kind = Text(verdict.kind, STYLES[STATUS[verdict.kind]])
            table.add_row(verdict.row.kernel, f"sm_{verdict.row.arch}", *_cells(verdict), kind)
        console.print(Text(f"\n{case}", "bold"), table)
    print()


def show_changes(verdicts: list[Verdict]) -> None:
    logs = set()
    for verdict in verdicts:
        if verdict.reasons:
            print(describe(verdict))
        if isinstance(verdict.outcome, Failed) and verdict.outcome.log not in logs:
            logs.add(verdict.outcome.log)  # a broken compiler says the same for every row
            for line in verdict.outcome.log.strip().splitlines()[-LOG_LINES:]:
                print(f"    | {line}")


def describe(verdict: Verdict) -> str:
    return f"{verdict.kind}: {verdict.row}: {'; '.join(verdict.reasons)}"


def _cells(verdict: Verdict) -> list[str]:
    used = verdict.outcome
    if not isinstance(used, Resources):
        return [""] * 5
    numbers = map(str, (used.registers, used.spill_bytes, used.shared_bytes))
    return [*numbers, counted(used.tensor_core), counted(used.bulk_copy)]
