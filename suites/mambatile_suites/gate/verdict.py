"""The verdict on a run, alone or against a baseline."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mambatile_suites.core.status import Status, worst
from mambatile_suites.gate.changes import Change, changes, stack_changes
from mambatile_suites.gate.drift import Group, by_machine
from mambatile_suites.gate.findings import (
    Finding,
    Pair,
    completeness,
    correctness,
    impossibility,
    interpreted,
    plausibility,
)
from mambatile_suites.gate.model import Run, Skip
from mambatile_suites.gate.rows import EAGER, Row, pair_up, row_findings
from mambatile_suites.gate.runfile import DEFAULT_RUN
from mambatile_suites.gate.timing import REPLAY_SHIFT, THRESHOLD
from mambatile_suites.gate.wording import counted, listed, one_line, percent

# What measures one case again, given its --impl and --case, and leaves this run's files alone.
REPLAY_OUT = ("--out", (DEFAULT_RUN.parent / "replay").as_posix())
REPLAY = ("mambatile", "run", "--no-check", *REPLAY_OUT)
# Most severe first.
LABELS = {
    Status.FAILED: "Failed",
    Status.CANNOT_JUDGE: "Cannot judge",
    Status.NOISY: "Too noisy to judge",
    Status.PASSED: "Passed",
}


@dataclass(frozen=True)
class Verdict:
    status: Status
    headline: str
    rows: list[Row]  # one per measurement, in the run's order
    findings: list[Finding]  # most severe first
    notes: list[str]
    changes: list[Change]
    base: Run | None
    threshold: float
    accept_command: str | None  # offered for a passing run that has measurements which no baseline gates

    @property
    def suspects(self) -> list[Pair]:
        """What a live run measures again. Wrong numbers are not among them: a second try must not clear those."""
        return [(row.impl, row.case) for row in self.rows if row.suspect]

    @property
    def without_baseline(self) -> list[Pair]:
        return [(row.impl, row.case) for row in self.rows if row.gated and row.base is None]


def judge(
    new: Run,
    base: Run | None,
    threshold: float = THRESHOLD,
    *,
    accept: str | None = None,
    replay: Sequence[str] = REPLAY,
) -> Verdict:
    """Judge a run. `accept` is the command that stores it, and `replay` the start of one that measures a case again."""
    findings = [*correctness(new), *plausibility(new)]
    comparable = base if base and base.header.device.name == new.header.device.name else None
    if base and not comparable:
        summary = f"the baseline is from {base.header.device.name} and this run from {new.header.device.name}"
        findings.append(Finding(Status.CANNOT_JUDGE, summary, details=["Times compare only on one model of GPU."]))
    if base and base.header.shard and base.header.shard != new.header.shard:
        summary = f"the baseline is only the shard {base.header.shard} of a run"
        findings.append(Finding(Status.CANNOT_JUDGE, summary, details=["Join its shards first: mambatile merge"]))
    groups = by_machine(new, comparable, threshold)
    judged = {
        (row.impl, row.case): (row, group.drift)
        for group in groups
        for row in pair_up(replace(new, measurements=group.measurements), comparable, group.drift, threshold)
    }
    rows = [_unless_impossible(judged[each.impl, each.case][0], new, comparable) for each in new.measurements]
    if comparable:
        findings += plausibility(restrict(comparable, judged), " in the baseline")
    for row in sorted(rows, key=lambda row: -row.timing.ratio.value if row.timing else 0):
        findings += row_findings(row, judged[row.impl, row.case][1])
    findings += completeness(new)
    if comparable:
        findings += _coverage(new, comparable, {(each.impl, each.case) for each in findings})
    findings.sort(key=lambda each: list(LABELS).index(each.status))
    if threshold != THRESHOLD:
        replay = [*replay, "--threshold", f"{100 * threshold:g}%"]
    findings = [_with_command(each, replay) for each in findings]

    status = worst(each.status for each in findings)
    notes = list(_notes(new, comparable, rows, groups)) if comparable else []
    if not new.header.checked:
        notes.insert(0, "This run has no equivalence results: only the benchmarks' own outputs were checked.")
    if shard := new.header.shard:
        notes.append(f"This is the shard {shard}. `mambatile merge` gives the verdict on the whole grid.")
    ungated = status == Status.PASSED and not shard and any(row.gated and row.base is None for row in rows)
    return Verdict(
        status=status,
        headline=one_line(_headline(status, new, base, rows, findings, threshold)),
        rows=rows,
        findings=findings,
        notes=notes,
        changes=changes(new.header, base.header) if base else [],
        base=base,
        threshold=threshold,
        accept_command=(accept or accept_command()) if ungated else None,
    )


def _unless_impossible(row: Row, new: Run, base: Run | None) -> Row:
    """Take the timing from a row with an impossible time, which is neither faster nor slower."""
    if row.timing and base and row.base and (impossibility(new, row.new) or impossibility(base, row.base)):
        return replace(row, timing=replace(row.timing, outcome="inconclusive", doubt="one of its times is impossible"))
    return row


def _with_command(finding: Finding, replay: Sequence[str]) -> Finding:
    if finding.command or not finding.case or finding.status == Status.PASSED:
        return finding
    return replace(finding, command=shlex.join([*replay, "--impl", finding.impl, "--case", finding.case]))


def accept_command(run: Path = DEFAULT_RUN, baselines: Path | None = None) -> str:
    folder = ["--baselines", baselines.as_posix()] if baselines else []
    return shlex.join(["mambatile", "accept", run.as_posix(), *folder]) + ' --reason "..."'


def restrict(base: Run, planned: Iterable[Pair]) -> Run:
    """The part of a baseline that a run of chosen implementations or cases answers for."""
    keep = set(planned)
    header = replace(
        base.header,
        planned=[pair for pair in base.header.planned if pair in keep],
        skipped=[each for each in base.header.skipped if (each.impl, each.case) in keep],
    )
    return Run(base.date, header, [each for each in base.measurements if (each.impl, each.case) in keep])


def _coverage(new: Run, base: Run, explained: set[Pair]) -> Iterator[Finding]:
    now = {(each.impl, each.case) for each in new.measurements}
    skips = {(each.impl, each.case): each for each in new.header.skipped}
    # The baseline's list counts too, or dropping an implementation from the run would be a way to pass.
    gated = {*new.header.gated, *base.header.gated}
    for each in base.measurements:
        pair = each.impl, each.case
        if each.impl not in gated or pair in now or (pair in explained and each.impl in new.header.gated):
            continue
        if skip := skips.get(pair):
            summary, details = f"{each.impl} no longer runs {each.case}", [f"{skip.kind}: {skip.reason}"]
        else:
            summary, details = f"{each.impl} on {each.case} is in the baseline and not in this run", []
        yield Finding(Status.CANNOT_JUDGE, summary, *pair, details)
    shared = {each.impl for each in base.measurements if (each.impl, each.case) in now}
    for impl in new.header.gated:
        if impl not in shared and impl not in interpreted(new):
            yield Finding(Status.CANNOT_JUDGE, f"the run and the baseline have no case of {impl} in common", impl)


def _notes(new: Run, base: Run, rows: list[Row], groups: list[Group]) -> Iterator[str]:
    if new.header.stack.name != base.header.stack.name:
        moved = stack_changes(new.header.stack, base.header.stack)
        versions = f": {', '.join(f'{each.name} {each.before} -> {each.after}' for each in moved)}" * bool(moved)
        yield f"The baseline is of the stack {base.header.stack.name}, not {new.header.stack.name}{versions}."
    if (host := max((row.host for row in rows if row.gated), default=1)) > 1 + EAGER.share / 3:
        yield f"The host's own time moved by {percent(host)}, which the eager times are allowed too."
    if added := [f"{row.impl} on {row.case}" for row in rows if row.gated and row.base is None]:
        yield f"Not in the baseline, so speed not gated: {listed(added)}."
    if shifted := [f"{row.impl} on {row.case}" for row in rows if row.gated and row.timing and row.timing.shifted]:
        most = f"{REPLAY_SHIFT * 1e6:g} µs"
        yield f"The same, as the replay moved by at most {most} and the kernels kept their time: {listed(shifted)}."
    now = {(row.impl, row.case) for row in rows}
    gated = {*new.header.gated, *base.header.gated}
    lost = Counter(each.impl for each in base.measurements if (each.impl, each.case) not in now)
    for impl, count in lost.items():
        if impl not in gated:
            yield f"{impl} was not measured on {counted(count, 'case')} of the baseline."
    compared = {row.case for row in rows if row.base}
    for group in groups:  # last, because a fleet has many and reports cut the list short
        if any(each.case in compared for each in group.measurements):
            text = str(group.drift or "The runs share no calibration, so a slower machine would look like slower code.")
            yield f"For {group.label}: {text}" if group.label else text


def _headline(
    status: Status, new: Run, base: Run | None, rows: list[Row], findings: list[Finding], threshold: float
) -> str:
    gated = [row for row in rows if row.gated]
    if status != Status.PASSED:
        others = sum(each.status != Status.PASSED for each in findings) - 1
        text = findings[0].summary + (f" (and {counted(others, 'more finding')})" if others else "")
    elif base is None:
        checked = sum(each.passed for each in new.header.checked if each.impl in new.header.gated)
        counts = {"checked case": checked, "benchmark": len(gated)}
        evidence = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        text = f"the numbers are right in {evidence}; speed not gated" + (" (no baseline)" if gated else "")
    else:
        cleared = "cleared by the baseline's commit"
        tally = Counter(cleared if row.cleared else row.outcome or "new, speed not gated" for row in gated)
        text = f"no slowdown beyond {100 * threshold:g}% ({', '.join(f'{n} {word}' for word, n in tally.items())})"
        if base.header.stack.name != new.header.stack.name:
            text += f" against the stack {base.header.stack.name}"
        compared, planned = sum(row.base is not None for row in gated), len(gated) + len(_unsupported(new))
        text = f"{compared} of {planned} cases gated; " * (compared < planned) + text
    part = f" (shard {new.header.shard} only)" if new.header.shard else ""
    return " ".join([f"{LABELS[status]}{part}: {text}.", *_limits(status, new, gated)])


def _unsupported(run: Run) -> list[Skip]:
    return [skip for skip in run.header.skipped if skip.impl in run.header.gated and skip.kind == "unsupported"]


def _limits(status: Status, new: Run, gated: list[Row]) -> Iterator[str]:
    """Yield what the verdict does not cover."""
    unchecked = sum(each.unsupported for each in new.header.checked if each.impl in new.header.gated)
    counts = {"check case": unchecked, "benchmark": len(_unsupported(new))}
    if status == Status.PASSED and any(counts.values()):
        yield f"Unsupported, so not judged: {' and '.join(counted(n, noun) for noun, n in counts.items() if n)}."
    words = [word for each in new.header.checked if each.impl in new.header.gated for word in each.unchecked]
    if status == Status.PASSED and words:
        yield f"Not checked: {', '.join(dict.fromkeys(words))}."
    if new.header.device.kind == "cpu":
        yield "No GPU speed was measured: this ran on a CPU."
    elif any(not row.new.details.sm_clock_mhz for row in gated):
        yield "NVML gave no readings, so a low clock or another process would have gone unseen."
