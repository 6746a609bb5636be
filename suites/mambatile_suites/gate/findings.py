"""Reasons not to pass, and those among them that a run shows without any baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from mambatile_suites.core.status import Status
from mambatile_suites.gate.drift import copy_bandwidth
from mambatile_suites.gate.model import CHECK, COMPILE, Measurement, Run
from mambatile_suites.gate.wording import duration

PEERS = ("mamba_ssm", "tilegym", "causal_conv1d", "vllm", "sglang", "torch.compile")
Pair = tuple[str, str]  # (impl, case)
# Of the memory floor. An honest call can beat it a little: writes may stay in the L2 cache, and a step reads only some
# of its pool's slots.
LEAST_SHARE_OF_FLOOR = 0.25


@dataclass(frozen=True)
class Finding:
    status: Status  # PASSED for what is reported and not gated
    summary: str  # one line, without a full stop
    impl: str = ""
    case: str = ""
    details: list[str] = field(default_factory=list)  # lines
    command: str | None = None  # what replays it


def fault(measurement: Measurement) -> str | None:
    details = measurement.details
    return details.fault or ("The output is not finite." if details.error is None else None)


def missing(run: Run) -> list[Pair]:
    """What was planned and has neither a measurement nor a reason."""
    known = {(each.impl, each.case) for each in run.measurements}
    known |= {(each.impl, each.case) for each in run.header.skipped}
    return [pair for pair in run.header.planned if pair not in known]


def correctness(run: Run) -> Iterator[Finding]:
    header = run.header
    for each in run.measurements:
        if text := fault(each):
            status = Status.FAILED if each.impl in header.gated else Status.PASSED
            yield Finding(status, f"{each.impl} is wrong on {each.case}", each.impl, each.case, text.splitlines())
    explained = set()
    for checked in header.checked:
        impl = checked.impl
        excused = impl in PEERS and impl not in header.gated
        for failure in checked.failures:
            status = Status.PASSED if excused else Status.CANNOT_JUDGE if failure.timed_out else Status.FAILED
            summary = f"{impl} {'timed out in' if failure.timed_out else 'fails'} the check on {failure.case}"
            explained.add(status)
            yield Finding(status, summary, impl, failure.case, failure.message.splitlines(), failure.replay)
        if impl in header.gated and checked.passed <= 0 and not checked.failures:
            yield Finding(Status.CANNOT_JUDGE, f"{impl} supports no case of the check", impl)
    for skip in header.skipped:
        if skip.kind == "error":
            status = Status.FAILED if skip.impl in header.gated else Status.PASSED
            summary = f"{skip.impl} raised an error on {skip.case}"
            yield Finding(status, summary, skip.impl, skip.case, skip.reason.splitlines())
    for step in header.steps:
        status = Status(step.status) if step.status in list(Status) else Status.CANNOT_JUDGE
        if status != Status.PASSED and not (step.name == CHECK and status in explained):
            causes = [step.summary, *step.notes * (step.name != CHECK)]  # the check's notes are on its coverage
            command = f"mambatile {COMPILE}" if step.name == COMPILE else None
            yield Finding(status, f"the {step.name} stage did not pass", details=causes, command=command)


def impossibility(run: Run, measurement: Measurement) -> str | None:
    """Return why a GPU cannot have done this measurement's work in its time, if that is so."""
    bandwidth, seconds = copy_bandwidth(run, measurement.case), median(measurement.seconds)
    if measurement.details.timer == "wall" or not bandwidth:
        return None
    floor = measurement.details.floor_bytes / bandwidth
    if seconds >= LEAST_SHARE_OF_FLOOR * floor:
        return None
    return f"It took {duration(seconds)}, and moving its inputs and outputs once takes {duration(floor)}."


def plausibility(run: Run, where: str = "") -> Iterator[Finding]:
    for each in run.measurements:
        if why := impossibility(run, each):
            status = Status.CANNOT_JUDGE if each.impl in run.header.gated else Status.PASSED
            summary = f"{each.impl}'s time on {each.case} is impossible{where}"
            yield Finding(status, summary, each.impl, each.case, [why, "The timed call did not do all of its work."])


def interpreted(run: Run) -> set[str]:
    """Return the implementations that a CPU can check, and cannot time."""
    return {skip.impl for skip in run.header.skipped if skip.kind == "interpreted"}


def completeness(run: Run) -> Iterator[Finding]:
    header = run.header
    if not header.gated:
        yield Finding(Status.CANNOT_JUDGE, "this run gates no implementation")
    for skip in header.skipped:
        if skip.impl in header.gated and skip.kind in ("unavailable", "out-of-memory"):
            what = "was unavailable for" if skip.kind == "unavailable" else "ran out of memory on"
            summary = f"{skip.impl} {what} {skip.case}"
            yield Finding(Status.CANNOT_JUDGE, summary, skip.impl, skip.case, skip.reason.splitlines())
    for impl, case in missing(run):
        if impl in header.gated:
            yield Finding(Status.CANNOT_JUDGE, f"the run ended before it measured {impl} on {case}", impl, case)
    measured = {each.impl for each in run.measurements}
    planned = {impl for impl, _ in header.planned}
    checked = {each.impl for each in header.checked}
    for impl in header.gated:
        if impl not in measured and (impl not in checked or (impl in planned and impl not in interpreted(run))):
            reasons = dict.fromkeys(f"{skip.kind}: {skip.reason}" for skip in header.skipped if skip.impl == impl)
            yield Finding(Status.CANNOT_JUDGE, f"{impl} was measured on no case", impl, details=list(reasons)[:3])
