"""The tables that the terminal, the Markdown and the HTML page share, as plain text."""

from dataclasses import dataclass
from statistics import median

from mambatile_suites.core.status import Status
from mambatile_suites.gate import wording
from mambatile_suites.gate.changes import provenance
from mambatile_suites.gate.drift import copy_bandwidth
from mambatile_suites.gate.findings import fault, missing
from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.rows import Row
from mambatile_suites.gate.verdict import LABELS, Verdict
from mambatile_suites.report.speed import Speedup, by_impl, is_nearest

NONE = "-"
NEAREST = "* The peer was not tuned for this case and compiler, and used the nearest configuration."
LEGEND = (
    "In a case's name, b is the batch, l the length, h the heads, g the groups (1 if absent), p the headdim (64), "
    "n the dstate and c the chunk size (128); for the norm, r is the rows and w a group's width; for the convolution, "
    "d is the channels, w its width (4) and k the state's tokens (4). The dtype and the optional arguments follow: "
    "init is initial_states, and bias is dt_bias or the operator's own. A first word names an operator other than the "
    "scan, and grad is a forward and a backward pass."
)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    align: str  # a letter per column: n for a name that must stay whole, r for a number, l for other text
    rows: list[list[str]]
    footnote: str = ""


def label(status: Status) -> str:
    """Of a finding: one that passes is only reported."""
    return "Not gated" if status == Status.PASSED else LABELS[status]


def origin(run: Run) -> str:
    facts = provenance(run.header)
    commit = f", commit {facts['Commit']}" if "Commit" in facts else ""
    return f"{facts.get('Device', NONE)}, stack {run.header.stack.name}, grid {run.header.grid}{commit}, {day(run)}"


def day(run: Run) -> str:
    return run.date[:10]


def worst_first(verdict: Verdict) -> list[Row]:
    """The compared rows that are gated or that moved: by outcome, and then by their change."""
    order = {"slower": 0, "inconclusive": 1, "faster": 2, "same": 3}
    keyed = [
        ((not row.gated, order[row.timing.outcome], -row.timing.ratio.value), row)
        for row in verdict.rows
        if row.timing and (row.gated or row.timing.outcome != "same")
    ]
    return [row for _, row in sorted(keyed, key=lambda each: each[0])]


def changed_times(rows: list[Row]) -> Table:
    cells = [
        [
            row.case,
            row.timing.outcome + ("" if row.gated else ", not gated"),
            wording.percent(row.timing.ratio.value),
            wording.interval(row.timing.ratio),
            wording.duration(median(row.base.seconds)),
            wording.duration(median(row.new.seconds)),
            row.impl,
        ]
        for row in rows
        if row.timing and row.base
    ]
    columns = ["Case", "Outcome", "Change", "95% interval", "Before", "Now", "Implementation"]
    return Table("", columns, "nlrrrrl", cells, "Change is in time: + is slower than the baseline, and - is faster.")


def speed_tables(run: Run, speedups: list[Speedup]) -> list[Table]:
    """For each implementation that is gated or has rivals: its time, and its speed-up over each of them."""
    tables = []
    measured = by_impl(run)
    for impl, ours in measured.items():
        rivals = [each for each in speedups if each.impl == impl]
        if not rivals and impl not in run.header.gated:
            continue
        rows = [
            [case, "wrong" if fault(each) else wording.duration(median(each.seconds))]
            + [_speedup_cell(rival, case, measured[rival.rival].get(case)) for rival in rivals]
            for case, each in ours.items()
        ]
        if rivals:
            rows.append(["geometric mean", "", *(f"{each.mean:.2f}x" for each in rivals)])
        title = f"{impl} ({_ways(ours)})" + (": time, and speed-up over each peer" if rivals else "")
        columns = ["Case", "CPU time" if run.header.device.kind == "cpu" else "Time", *(each.rival for each in rivals)]
        footnote = " ".join(
            [f"Above 1x, {impl} is the faster."] * bool(rivals) + [NEAREST] * any(each.nearest for each in rivals)
        )
        tables.append(Table(title, columns, "n" + "r" * (len(columns) - 1), rows, footnote))
    return tables


def _speedup_cell(speedup: Speedup, case: str, theirs: Measurement | None) -> str:
    if theirs is None or case not in speedup.by_case:
        return NONE
    return f"{'*' if is_nearest(theirs) else ''}{speedup.by_case[case]:.2f}x"


def _ways(measured: dict[str, Measurement]) -> str:
    return ", ".join(dict.fromkeys(each.details.how for each in measured.values()))


def floor_distances(run: Run) -> Table:
    measured = by_impl(run)
    sizes = {each.case: each.details.floor_bytes for each in run.measurements if each.details.floor_bytes > 0}
    floors = {case: size / bandwidth for case, size in sizes.items() if (bandwidth := copy_bandwidth(run, case))}

    def distance(each: Measurement | None, floor: float) -> str:
        return NONE if each is None or fault(each) else f"{median(each.seconds) / floor:.1f}x"

    rows = [
        [case, wording.duration(floor), *(distance(ours.get(case), floor) for ours in measured.values())]
        for case, floor in floors.items()
    ]
    return Table("", ["Case", "Floor", *measured], "n" + "r" * (1 + len(measured)), rows)


def errors(run: Run) -> Table:
    rows = []
    for impl, measured in by_impl(run).items():
        finite = [each.details.error for each in measured.values() if each.details.error is not None]
        spread = [f"{pick(finite):.1e}" if finite else NONE for pick in (min, max)]
        wrong = sum(fault(each) is not None for each in measured.values())
        rows.append([impl, str(len(measured)), str(wrong), *spread])
    columns = ["Implementation", "Cases", "Wrong", "Least", "Greatest"]
    return Table("Benchmarks: relative L2 error against the float64 scan", columns, "nrrrr", rows)


def checks(run: Run) -> Table:
    columns = ["Implementation", "Ran as", "Passed", "Failed", "Unsupported", "Against Triton", "Element", "Tensor"]
    rows = [
        [each.impl, each.how, *map(str, (each.passed, len(each.failures), each.unsupported, each.compared_with_triton))]
        + [f"{share:.0%}" if each.passed else NONE for share in (each.worst_element, each.worst_tensor)]
        for each in run.header.checked
    ]
    footnote = "Element and Tensor: the largest share of each error bound that a passing case used."
    return Table("Equivalence suite", columns, "nlrrrrrr", rows, footnote)


def measurements(run: Run) -> Table:
    rows = [
        [
            each.case,
            each.impl,
            wording.duration(median(each.seconds)),
            each.details.timer,
            wording.duration(median(each.details.eager_seconds)) if each.details.eager_seconds else NONE,
            NONE if each.details.peak_bytes is None else wording.mebibytes(each.details.peak_bytes),
            NONE if each.details.kept_bytes is None else wording.mebibytes(each.details.kept_bytes),
            "not finite" if each.details.error is None else f"{each.details.error:.1e}",
            each.details.configuration_source or NONE,
        ]
        for each in run.measurements
    ]
    columns = [
        "Case",
        "Implementation",
        "Time",
        "Timer",
        "Eager",
        "Peak memory",
        "Kept for backward",
        "Error",
        "Configuration",
    ]
    return Table("", columns, "nnrlrrrrl", rows)


def differences(verdict: Verdict) -> Table:
    rows = [[each.name, each.before, each.after] for each in verdict.changes]
    return Table("What differs from the baseline", ["What", "Baseline", "This run"], "lll", rows)


def components(run: Run) -> Table:
    words = {True: "matches", False: "differs", None: NONE}
    rows = [
        [each.name, each.disclosed or "not disclosed", each.actual or "absent", words[each.matches]]
        for each in run.header.stack.components
    ]
    return Table(
        "The stack, beside the one NVIDIA disclosed", ["Component", "Disclosed", "Actual", "Match"], "llll", rows
    )


def gaps(run: Run) -> list[tuple[str, list[str]]]:
    """What was not measured: each reason once, with its cases."""
    cases: dict[str, list[str]] = {}
    for skip in run.header.skipped:
        reason = (skip.reason.strip().splitlines() or ["no reason given"])[0]
        cases.setdefault(f"{skip.impl}, {skip.kind}: {reason}", []).append(skip.case)
    for impl, case in missing(run):
        cases.setdefault(f"{impl}, missing: the run ended first", []).append(case)
    return list(cases.items())
