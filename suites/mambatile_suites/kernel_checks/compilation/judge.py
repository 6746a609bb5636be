"""Holding each row against the stored one."""

import sys
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mambatile_suites.core.status import Status
from mambatile_suites.kernel_checks.compilation.build import Failed, Outcome
from mambatile_suites.kernel_checks.compilation.resources import Resources, generation
from mambatile_suites.kernel_checks.compilation.targets import Row

# Spills may grow by this many bytes plus this share of the stored ones: a small edit moves a few registers.
SPILL_BYTES, SPILL_SHARE = 32, 0.10

Kind = Literal["same", "changed", "not gated", "failed", "worse", "new", "vanished"]
STATUS: dict[Kind, Status] = {
    "same": Status.PASSED,
    "changed": Status.PASSED,
    "not gated": Status.PASSED,
    "failed": Status.FAILED,
    "worse": Status.FAILED,
    "new": Status.CANNOT_JUDGE,
    "vanished": Status.CANNOT_JUDGE,
}


@dataclass(frozen=True)
class Verdict:
    row: Row
    outcome: Outcome | None  # None: the row has vanished
    kind: Kind
    reasons: list[str] = field(default_factory=list)


def judge(outcomes: dict[Row, Outcome], stored: dict[Row, Resources] | None) -> list[Verdict]:
    """`stored` is None where this stack has no stored results at all."""
    return [_verdict(row, outcomes.get(row), stored) for row in sorted({*outcomes, *(stored or ())})]


def _verdict(row: Row, now: Outcome | None, stored: dict[Row, Resources] | None) -> Verdict:
    if now is None:
        return Verdict(row, now, "vanished", ["it is stored, but no longer launched"])
    if isinstance(now, Failed):
        return Verdict(row, now, "failed", [now.reason])
    if stored is None:
        return Verdict(row, now, "not gated")
    if row not in stored:
        return Verdict(row, now, "new", ["nothing is stored for it"])
    if faults := _faults(stored[row], now):
        return Verdict(row, now, "worse", faults)
    changes = _changes(stored[row], now)
    return Verdict(row, now, "changed" if changes else "same", changes)


def _faults(before: Resources, now: Resources) -> list[str]:
    faults = []
    allowed = before.spill_bytes + SPILL_BYTES + int(SPILL_SHARE * before.spill_bytes)
    if now.spill_bytes > allowed:
        faults.append(f"spills grew from {before.spill_bytes} to {now.spill_bytes} bytes, past the allowed {allowed}")
    old, new = ([generation(name) for name in used.tensor_core] or [0] for used in (before, now))
    # The oldest counts too: one matmul of several can fall back while the others stay.
    if max(new) < max(old) or min(new) < min(old):
        faults.append(f"tensor cores fell from {counted(before.tensor_core)} to {counted(now.tensor_core)}")
    return faults


def _changes(before: Resources, now: Resources) -> list[str]:
    pairs = {
        "registers": (before.registers, now.registers),
        "spill bytes": (before.spill_bytes, now.spill_bytes),
        "shared bytes": (before.shared_bytes, now.shared_bytes),
        "tensor cores": (counted(before.tensor_core), counted(now.tensor_core)),
        "TMA": (counted(before.bulk_copy), counted(now.bulk_copy)),
    }
    return [f"{name} {old} -> {new}" for name, (old, new) in pairs.items() if old != new]


def counted(instructions: dict[str, int]) -> str:
    return " + ".join(f"{count} {name}" for name, count in sorted(instructions.items())) or "none"


LOG_WIDTH = 140  # where there is no terminal to fit
LOG_LINES = 12
STYLES = {Status.PASSED: "", Status.FAILED: "bold red", Status.CANNOT_JUDGE: "bold yellow"}
NUMBERS = ("registers", "spill B", "shared B")


def show_table(verdicts: list[Verdict]) -> None:
    console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH, markup=False, highlight=False)
    ordered = sorted(verdicts, key=lambda verdict: (verdict.row.case, verdict.row.kernel, verdict.row.arch))
    for case, members in groupby(ordered, lambda verdict: verdict.row.case):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in ("kernel", "target", *NUMBERS, "tensor cores", "TMA", "verdict"):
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
