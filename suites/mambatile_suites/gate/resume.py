"""`--resume`: which part of an earlier run file stands."""

from dataclasses import replace
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.changes import changes
from mambatile_suites.gate.drift import drift
from mambatile_suites.gate.findings import missing
from mambatile_suites.gate.model import CHECK, COMPILE, Calibration, Header, Run, Stage
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.timing import THRESHOLD, unsteadiness
from mambatile_suites.gate.wording import counted, listed, one_line


def read_earlier(path: Path, header: Header) -> Run | None:
    """None if there is no file. Raises if it is of another run: two must never be mixed into one."""
    if not path.exists():
        return None
    run = read_run(path)
    differing = [f"{each.name} ({each.before} then, {each.after} now)" for each in changes(header, run.header)]
    if not differing and header.commit != run.header.commit:
        differing.append("the uncommitted changes")
    if not differing and header.sources != run.header.sources:
        differing.append("the implementations' source files")
    if (header.planned, header.gated, header.shard) != (run.header.planned, run.header.gated, run.header.shard):
        differing.append("the cases or implementations")
    if differing:
        raise CannotJudgeError(
            one_line(
                f"Cannot resume {path}, which differs in: {listed(differing, 3)}. Leave --resume out to replace it."
            )
        )
    return run


def with_earlier_checks(header: Header, earlier: Run | None) -> Header:
    """Return the header with what the check and the compile check found before the run was interrupted."""
    if earlier is None:
        return header
    steps = [step for step in earlier.header.steps if step.name in (CHECK, COMPILE)]
    return replace(header, checked=earlier.header.checked, steps=steps)


def finished_cases(run: Run) -> set[str]:
    """Those that lack nothing which another try could bring, and whose samples are steady."""
    again = {case for _, case in missing(run)}
    again |= {skip.case for skip in run.header.skipped if skip.kind in ("out-of-memory", "unavailable")}
    again |= {each.case for each in run.measurements if unsteadiness(each, THRESHOLD)}
    return {case for _, case in run.header.planned} - again


def resumed_step(earlier: Run, calibration: Calibration) -> Stage:
    summary = f"{counted(len(finished_cases(earlier)), 'case')} kept from {earlier.date[:16].replace('T', ' ')} UTC"
    moved = drift(calibration, earlier.header.calibration, THRESHOLD)
    return Stage("resume", Status.PASSED, f"{summary}. {moved}" if moved else summary)
