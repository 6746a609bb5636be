"""Speed against the peers, and against the memory floor."""

from dataclasses import dataclass
from statistics import geometric_mean, median

from mambatile_suites.gate.findings import PEERS, fault
from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.timing import disturbance
from mambatile_suites.gate.wording import counted


@dataclass(frozen=True)
class Speedup:
    """How many times as fast as a rival one implementation is."""

    impl: str
    rival: str
    by_case: dict[str, float]
    nearest: list[str]  # the cases on which the rival borrowed another shape's configuration

    @property
    def mean(self) -> float:
        return geometric_mean(self.by_case.values())

    def __str__(self) -> str:
        values = self.by_case.values()
        text = f"{self.impl} is {self.mean:.2f}x as fast as {self.rival}"
        text += f" (geometric mean of {counted(len(values), 'case')}, {min(values):.2f}x to {max(values):.2f}x)."
        if self.nearest:
            text += f" On {len(self.nearest)} of them {self.rival} used the nearest tuning record."
        return text


def by_impl(run: Run) -> dict[str, dict[str, Measurement]]:
    """Gated implementations first, and peers last."""
    found: dict[str, dict[str, Measurement]] = {}
    for each in sorted(run.measurements, key=lambda each: (each.impl not in run.header.gated, each.impl in PEERS)):
        found.setdefault(each.impl, {})[each.case] = each
    return found


def is_nearest(measurement: Measurement) -> bool:
    return "nearest" in (measurement.details.configuration_source or "").lower()


def speedup(ours: Measurement, theirs: Measurement | None) -> float | None:
    """None where the figure would mislead: a wrong result has no speed, and two timers count different things."""
    if theirs is None or fault(ours) or fault(theirs) or ours.details.timer != theirs.details.timer:
        return None
    return median(theirs.seconds) / median(ours.seconds)


def speedups(run: Run) -> list[Speedup]:
    """Everything that is gated or is no peer, against each peer and each implementation that is not gated."""
    measured, gated = by_impl(run), run.header.gated
    found = []
    for impl, ours in measured.items():
        for rival, theirs in measured.items():
            if impl != rival and (impl in gated or impl not in PEERS) and (rival in PEERS or rival not in gated):
                by_case = {case: value for case, each in ours.items() if (value := speedup(each, theirs.get(case)))}
                if by_case and (impl in gated or rival in PEERS):
                    found.append(Speedup(impl, rival, by_case, [case for case in by_case if is_nearest(theirs[case])]))
    return found


def caveats(run: Run) -> list[str]:
    """What a reader should know before quoting a speed-up."""
    notes = []
    for impl, measured in by_impl(run).items():
        if count := sum(each.details.timer == "events" for each in measured.values()):
            notes.append(
                f"{impl} could not be captured in a graph on {counted(count, 'case')}. It was timed between "
                "plain events there, which counts launch gaps, so it is not set against graph times."
            )
    doubts = [doubt for each in run.measurements if (doubt := disturbance(each))]
    if doubts:
        notes.append(f"Disturbed, and so in doubt: {counted(len(doubts), 'measurement')}. In the first, {doubts[0]}.")
    return notes
