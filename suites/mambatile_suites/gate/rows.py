"""Each measurement beside its baseline's: time, eager time, peak memory and error."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median

from mambatile_suites.core.status import Status
from mambatile_suites.gate.drift import Drift
from mambatile_suites.gate.findings import Finding, fault
from mambatile_suites.gate.interval import Ratio
from mambatile_suites.gate.model import Confirmation, Measurement, Run
from mambatile_suites.gate.timing import CLOCK_SPREAD, Timing, compare_times
from mambatile_suites.gate.why import why
from mambatile_suites.gate.wording import duration, interval, mebibytes, percent


@dataclass(frozen=True)
class Allowance:
    """Growth fails only when it is past both the share and the amount."""

    share: float
    amount: float

    def exceeded(self, new: float | None, base: float | None) -> bool:
        return new is not None and base is not None and new - base > max(self.share * base, self.amount)


EAGER = Allowance(0.75, 20e-6)  # hosts differ by tens of percent
MEMORY = Allowance(0.05, 2 * 2**20)  # PyTorch's allocator rounds large blocks up
ERROR = Allowance(0.25, 1e-6)  # another order of summing moves float32 results by less than the amount


@dataclass(frozen=True)
class Row:
    new: Measurement
    gated: bool
    base: Measurement | None = None
    timing: Timing | None = None  # None without a baseline by the same timer
    confirmation: Confirmation | None = None  # if it was with this baseline's commit, and at this threshold
    host: float = 1.0  # by what factor the host itself is shown to have slowed

    @property
    def cleared(self) -> bool:
        """Whether the code kept up with the baseline's commit, so that something else must have moved."""
        return self.confirmation is not None and self.confirmation.passed

    @property
    def impl(self) -> str:
        return self.new.impl

    @property
    def case(self) -> str:
        return self.new.case

    @property
    def outcome(self) -> str | None:
        return self.timing.outcome if self.timing else None

    @property
    def suspect(self) -> bool:
        """Whether noise could be all that keeps this row from passing."""
        if not self.gated or self.base is None or self.cleared or fault(self.new) or any(growth(self.new, self.base)):
            return False
        return self.outcome in ("slower", "inconclusive") or eager_growth(self) is not None


def pair_up(new: Run, base: Run | None, drift: Drift | None, threshold: float) -> list[Row]:
    earlier = {(each.impl, each.case): each for each in base.measurements} if base else {}
    rows = []
    for each in new.measurements:
        old = earlier.get((each.impl, each.case))
        timing = compare_times(each, old, threshold) if old and old.details.timer == each.details.timer else None
        confirmation = each.details.rematch
        if confirmation and (
            not base or (confirmation.commit, confirmation.threshold) != (base.header.commit.id, threshold)
        ):
            confirmation = None
        rows.append(Row(each, each.impl in new.header.gated, old, timing, confirmation))
    peers = defaultdict(list)
    for row in rows:
        if row.timing and not row.gated:
            peers[row.case].append(row)
    return [_against_the_machine(row, peers[row.case], drift, threshold) if row.timing else row for row in rows]


def _against_the_machine(row: Row, peers: list[Row], drift: Drift | None, threshold: float) -> Row:
    """Make a row inconclusive where a slower machine could explain its loss, or a faster one could hide a loss."""
    assert row.timing
    ratio, outcome, clock = row.timing.ratio, row.timing.outcome, _clock_factor(row)
    # A peer ran on the same card in the same minute, so the machine's change reached this case only as far as the peer.
    others = [peer for peer in peers if peer is not row]
    changes = [peer.timing.ratio.value for peer in others if peer.timing]
    spared = any(each < 1 + threshold / 3 for each in changes)
    own_doing = any(_clock_factor(peer) == 1 for peer in peers)  # a kernel can draw enough power to lower the clock
    slowdown = max(1 if own_doing else clock, drift.slowdown if drift and not spared else 1)
    speedup = max([min(1, clock, drift.speedup if drift else 1), *changes])

    doubt = None
    if outcome == "slower" and row.timing.by_mean and any(_has_slow_calls(each, threshold) for each in others):
        doubt = "some of its calls were slow, and so were some of a peer's"
    elif outcome == "slower" and slowdown > 1 and ratio.low <= slowdown * (1 + threshold):
        doubt = f"{_moved(row, slowdown)}, which could explain it"
    elif outcome in ("same", "faster") and speedup < 1 / (1 + threshold) and ratio.value > speedup * (1 + threshold):
        doubt = f"{_moved(row, speedup)} and this did not keep up, which could hide a slowdown"
    timing = replace(row.timing, outcome="inconclusive", doubt=doubt, shifted=False) if doubt else row.timing
    return replace(row, timing=timing, host=_host_factor(peers, drift))


def _has_slow_calls(peer: Row, threshold: float) -> bool:
    """Return whether its mean has lost more than its median. That needs no interval, since it only casts a doubt."""
    assert peer.base
    now, then = (fmean(each.seconds) / median(each.seconds) for each in (peer.new, peer.base))
    return now > (1 + threshold) * then


def _clocks(row: Row) -> tuple[float, float] | None:
    """The median SM clock now and in the baseline, if they differ."""
    if not row.base or not row.new.details.sm_clock_mhz or not row.base.details.sm_clock_mhz:
        return None
    now, then = median(row.new.details.sm_clock_mhz), median(row.base.details.sm_clock_mhz)
    return (now, then) if 0 < min(now, then) < max(now, then) * (1 - CLOCK_SPREAD) else None


def _clock_factor(row: Row) -> float:
    now, then = _clocks(row) or (1, 1)
    return then / now


def _moved(row: Row, factor: float) -> str:
    if clocks := _clocks(row):
        return "the GPU's clock was {:.0f} MHz, not {:.0f}".format(*clocks)
    return f"the machine's own time moved by {percent(factor)}"


def _host_factor(peers: list[Row], drift: Drift | None) -> float:
    """The slowdown of the host's fixed calls, or the least among the peers' eager times if that is more."""
    eager = [times[0] / times[1] for peer in peers if (times := _eager_times(peer)) and times[1] > 0]
    return max(1.0, min(eager, default=1.0), (drift and drift.host) or 1.0)


def row_findings(row: Row, drift: Drift | None) -> Iterator[Finding]:
    new, base, timing = row.new, row.base, row.timing
    if base is None:
        return

    def finding(status: Status, summary: str, details: list[str]) -> Finding:
        return Finding(status if row.gated else Status.PASSED, summary, row.impl, row.case, details)

    def timed(status: Status, summary: str, details: list[str]) -> Finding:
        if row.cleared:
            return finding(Status.PASSED, f"{summary}, but the code is not the cause", details)
        return finding(status, summary, details)

    confirmation = [_confirmation(row.confirmation)] if row.confirmation else []
    confirmed = row.confirmation is not None and row.confirmation.outcome == "slower"
    if timing is None:
        timers = f"The timer was {base.details.timer!r} and is {new.details.timer!r}, so the times do not compare."
        yield finding(Status.CANNOT_JUDGE, f"{row.impl} was timed in another way on {row.case}", [timers])
    elif timing.outcome == "slower" or confirmed:
        ratio = row.confirmation.ratio if row.confirmation and timing.outcome != "slower" else timing.ratio.value
        summary = f"{row.impl} is {percent(ratio)[1:]} slower on {row.case}"
        cause = (
            ["The machine does not explain this: the code or its stack moved."] if drift and not drift.unclear else []
        )
        yield timed(
            Status.FAILED,
            summary,
            [_times(new, base, timing), *(confirmation or cause), *why(new.details, base.details)],
        )
    elif timing.outcome == "inconclusive" and row.gated:
        summary = f"{row.impl} is inconclusive on {row.case}: {timing.doubt}"
        yield timed(Status.NOISY, summary, [_times(new, base, timing), *confirmation])
    for what, change in growth(new, base):
        yield finding(Status.FAILED, f"{row.impl}'s {what} grew on {row.case}", [change])
    if eager := eager_growth(row):
        status = Status.NOISY if new.details.other_processes > 0 else Status.FAILED
        yield timed(status, f"{row.impl}'s eager time grew on {row.case}", [eager, *confirmation])


def _confirmation(confirmation: Confirmation) -> str:
    change = (
        f"{percent(confirmation.ratio)} ({interval(Ratio(confirmation.ratio, confirmation.low, confirmation.high))})"
    )
    text = f"a run interleaved with the baseline's commit, {confirmation.commit[:12]}, on one card: "
    text += f"{confirmation.outcome}, {change}."
    if confirmation.passed:
        return f"Not confirmed by {text} The machine or its software moved: accept a new baseline."
    return f"{'Confirmed' if confirmation.outcome == 'slower' else 'Not cleared'} by {text}"


def growth(new: Measurement, base: Measurement) -> Iterator[tuple[str, str]]:
    now, then = new.details, base.details
    if MEMORY.exceeded(now.peak_bytes, then.peak_bytes):
        change = f"{mebibytes(then.peak_bytes or 0)} -> {mebibytes(now.peak_bytes or 0)}"
        yield "peak memory", f"{change}; {MEMORY.share:.0%} more is allowed"
    if ERROR.exceeded(now.error, then.error):
        yield "error against the scan", f"{then.error:.2e} -> {now.error:.2e}; {ERROR.share:.0%} more is allowed"


def _eager_times(row: Row) -> tuple[float, float] | None:
    """The host's median time per call, now and in the baseline. On a CPU that is the measurement itself, so None."""
    now, then = row.new.details.eager_seconds, row.base.details.eager_seconds if row.base else []
    return (median(now), median(then)) if now and then and row.new.details.timer != "wall" else None


def eager_growth(row: Row) -> str | None:
    if not (times := _eager_times(row)) or not EAGER.exceeded(times[0] / row.host, times[1]):
        return None
    host = f", on top of the host's own {percent(row.host)}" * (row.host > 1)
    return (
        f"{duration(times[1])} -> {duration(times[0])} of host time per call; {EAGER.share:.0%} more is allowed{host}"
    )


def _times(new: Measurement, base: Measurement, timing: Timing) -> str:
    typical = fmean if timing.by_mean else median
    change = f"{duration(typical(base.seconds))} -> {duration(typical(new.seconds))}"
    if timing.by_mean:
        change = f"The median held, but some calls take up to {duration(max(new.seconds))}. On average: {change}"
    again = ", measured again in a new process" if new.details.attempt > 1 else ""
    return f"{change} (95% interval {interval(timing.ratio)}){again}"
