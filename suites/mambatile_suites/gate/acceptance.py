"""Which runs may become a baseline, and what a baseline remembers of those before it."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import TypeVar

from mambatile_suites.core.status import Status
from mambatile_suites.gate.findings import Pair, missing
from mambatile_suites.gate.model import Best, Measurement, Run
from mambatile_suites.gate.rows import Row, eager_growth, growth
from mambatile_suites.gate.timing import unsteadiness
from mambatile_suites.gate.verdict import judge, restrict
from mambatile_suites.gate.wording import percent

Amount = TypeVar("Amount", int, float)


def objections(run: Run, threshold: float) -> Iterator[tuple[Status, str]]:
    """Why this run is wrong, incomplete or inconclusive."""
    if shard := run.header.shard:
        yield Status.CANNOT_JUDGE, f"it is only the shard {shard}; accept what `mambatile merge` makes of all shards"
    for finding in judge(run, None).findings:
        if finding.status != Status.PASSED:
            yield finding.status, finding.summary
    for impl, case in missing(run):
        if impl not in run.header.gated:
            yield Status.CANNOT_JUDGE, f"the run ended before it measured {impl} on {case}"
    gated = [each for each in run.measurements if each.impl in run.header.gated]
    if not gated:
        yield Status.CANNOT_JUDGE, "the run has no measurement of a gated implementation"
    for each in gated:
        if doubt := unsteadiness(each, threshold):
            yield Status.NOISY, f"{each.impl} is inconclusive on {each.case}: {doubt}"


def dropped(run: Run, previous: Run) -> list[Pair]:
    """What the previous baseline covers and this run does not."""
    now = {(each.impl, each.case) for each in run.measurements}
    return [(each.impl, each.case) for each in previous.measurements if (each.impl, each.case) not in now]


def regressions(run: Run, previous: Run, threshold: float) -> dict[Pair, str]:
    """Return how each gated measurement is worse than the best accepted one, if it is past what the gate allows."""
    best = replace(previous, measurements=list(map(_at_its_best, previous.measurements)))
    rows = judge(run, restrict(best, run.header.planned), threshold).rows
    return {(row.impl, row.case): loss for row in rows if row.gated and (loss := next(_losses(row, threshold), None))}


def bests(run: Run, previous: Run, regressed: set[Pair]) -> list[Best | None]:
    """Return what each measurement is to remember. A regression that was allowed starts anew."""
    earlier = {(each.impl, each.case): each for each in previous.measurements}
    found: list[Best | None] = []
    for each in run.measurements:
        old = earlier.get(pair := (each.impl, each.case))
        if old and pair not in regressed and each.impl in run.header.gated and old.details.timer == each.details.timer:
            then, now = _best_of(old), _best_of(replace(each, details=replace(each.details, best=None)))
            memory, error = _least(then.peak_bytes, now.peak_bytes), _least(then.error, now.error)
            found.append(Best(min(then.seconds, now.seconds), memory, error))
        else:
            found.append(None)
    return found


def _losses(row: Row, threshold: float) -> Iterator[str]:
    if row.timing and row.outcome != "same" and row.timing.ratio.value > 1 + threshold:
        doubt = f" (in doubt: {row.timing.doubt})" if row.timing.doubt else ""
        yield f"{row.impl} is {percent(row.timing.ratio.value)[1:]} slower on {row.case}{doubt}"
    for what, _ in growth(row.new, row.base) if row.base else ():
        yield f"{row.impl}'s {what} grew on {row.case}"
    if eager_growth(row):
        yield f"{row.impl}'s eager time grew on {row.case}"


def _best_of(measurement: Measurement) -> Best:
    details = measurement.details
    return details.best or Best(median(measurement.seconds), details.peak_bytes, details.error)


def _at_its_best(measurement: Measurement) -> Measurement:
    """Scale a measurement to the best accepted time, so that it keeps its spread."""
    best = _best_of(measurement)
    scale = best.seconds / median(measurement.seconds)
    details = replace(measurement.details, peak_bytes=best.peak_bytes, error=best.error)
    return replace(measurement, seconds=[scale * each for each in measurement.seconds], details=details)


def _least(first: Amount | None, second: Amount | None) -> Amount | None:
    return min((each for each in (first, second) if each is not None), default=None)
