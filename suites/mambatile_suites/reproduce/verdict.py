"""Three things, kept apart: whether the conditions matched, what was measured, and what follows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from mambatile_suites.core.claim import ANNOUNCED, BENCHMARK
from mambatile_suites.core.status import Status, worst
from mambatile_suites.gate.findings import Finding, Pair
from mambatile_suites.gate.model import Header, Run
from mambatile_suites.gate.timing import Timing, unsteadiness
from mambatile_suites.gate.verdict import LABELS, judge
from mambatile_suites.gate.wording import counted, listed, one_line
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.reproduce.evidence import MAMBA_SSM, PUBLISHED, REPEAT, TILEGYM, Evidence, all_gated
from mambatile_suites.reproduce.ratios import Gain, gain_in, times

# What makes the kernels and runs them. The rest is listed where it differs, and does not bar a confirmation.
DECISIVE = ("GPU", "Compute capability", "mamba_ssm", "Triton", "cuTile", "tileiras", "PyTorch")


@dataclass(frozen=True)
class Condition:
    name: str
    disclosed: str | None
    actual: str | None
    matches: bool | None  # None: nothing was disclosed


@dataclass(frozen=True)
class Conclusion:
    status: Status
    text: str
    problems: list[str]  # with the measurements, most severe first


def conditions(header: Header) -> list[Condition]:
    card, model = header.device, ANNOUNCED.gpu.split()[0]

    def amount(name: str, disclosed: float, actual: float | None, unit: str) -> Condition:
        return Condition(name, f"{disclosed:g} {unit}", f"{actual:g} {unit}" if actual else None, actual == disclosed)

    found = {each.name: each for each in header.stack.components}
    return [
        Condition("GPU", ANNOUNCED.gpu, card.name, model in card.name.split()),
        Condition("Compute capability", ANNOUNCED.capability, card.capability, card.capability == ANNOUNCED.capability),
        amount("Highest clock", ANNOUNCED.clock_mhz, card.max_sm_clock_mhz, "MHz"),
        amount("Power limit", ANNOUNCED.power_watts, card.power_limit_watts, "W"),
        *(Condition(name, version, None, False) for name, version in ANNOUNCED.stack.items() if name not in found),
        *(Condition(each.name, each.disclosed, each.actual, each.matches) for each in found.values()),
    ]


def differing(header: Header) -> tuple[list[str], list[str]]:
    """The decisive conditions that differ, and the other ones."""
    names = [each.name for each in conditions(header) if each.matches is False]
    return [name for name in names if name in DECISIVE], [name for name in names if name not in DECISIVE]


def tally(found: Gain) -> tuple[int, int, int]:
    """How many points lie below, inside and above the claim, which has two decimals."""
    values = [round(ratio.value, 2) for ratio in found.points.values()]
    below, above = sum(value < ANNOUNCED.low for value in values), sum(value > ANNOUNCED.high for value in values)
    return below, len(values) - below - above, above


def conclude(evidence: Evidence, threshold: float) -> Conclusion:
    run = evidence[PUBLISHED]
    blocking = _ranked([*_faults(run), *_gaps(run), *_doubts(run, threshold)])
    others = [each for part, other in evidence.items() if part != PUBLISHED for each in _faults(other, f"{part}: ")]
    if REPEAT in evidence and not blocking and not (second := agreement(run, evidence[REPEAT], threshold)).holds:
        others.append(Finding(Status.NOISY, f"the second run does not agree with the first: {second}"))
    problems = _ranked(blocking + others)
    found = gain_in(run, TILEGYM, MAMBA_SSM)
    if found and not blocking:
        status, text = _follows(run.header, found, threshold)
    else:
        status, text = problems[0].status, f"No conclusion: {blocking[0].summary}."
    statuses = [status, *(each.status for each in problems)]
    return Conclusion(
        worst(statuses), one_line(text), [one_line(f"{LABELS[each.status]}: {each.summary}.") for each in problems]
    )


def _follows(header: Header, found: Gain, threshold: float) -> tuple[Status, str]:
    """Either end of the claim gets the gate's threshold, and each point the benefit of its interval."""
    reach = [ratio.high * (1 + threshold) for ratio in found.points.values()]
    short = sum(each < ANNOUNCED.low for each in reach)
    misses = [f"{short} of the {len(reach)} points clearly miss {times(ANNOUNCED.low)}"] * bool(short)
    misses += [f"no point reaches {times(ANNOUNCED.high)}"] * (max(reach) < ANNOUNCED.high)
    measured = f"NVIDIA's kernels are {found.range} as fast as mamba_ssm's, {times(found.mean)} on the geometric mean"
    measured += f", against the claimed {ANNOUNCED.range}" + (f"; {' and '.join(misses)}." if misses else ".")
    decisive, minor = differing(header)
    if not decisive:
        caveat = f" These differ from what was disclosed: {', '.join(minor)}." if minor else ""
        word = "Not confirmed" if misses else "Confirmed"
        return Status.FAILED if misses else Status.PASSED, f"{word} on the disclosed GPU and stack: {measured}{caveat}"
    carries = "does not carry over" if found.mean.high < ANNOUNCED.low else "carries over" + " in part" * bool(misses)
    return Status.PASSED, (
        f"The claim {carries} to the {header.device.name} with the stack {header.stack.name}: {measured} "
        f"This neither confirms nor refutes it, because these differ: {', '.join(decisive)}."
    )


@dataclass(frozen=True)
class Agreement:
    differences: list[float]  # between the two medians of each measurement, as shares
    outcomes: Counter[str]  # the gate's
    threshold: float
    retried: int  # cases that either run measured more than once

    @property
    def holds(self) -> bool:
        return set(self.outcomes) == {"same"}

    def __str__(self) -> str:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.most_common())
        text = f"at its threshold of {100 * self.threshold:g}% the gate finds {outcomes}"
        if self.retried:
            text += f", with {counted(self.retried, 'point')} measured again"
        if not self.differences:
            return text
        typical, most = median(self.differences), max(self.differences)
        return f"{text}; the medians differ by {typical:.1%} typically and {most:.1%} at most"


def agreement(first: Run, second: Run, threshold: float) -> Agreement:
    timings = _compared(first, second, threshold).values()
    outcomes = Counter[str](each.outcome for each in timings) + Counter(missing=len(first.measurements) - len(timings))
    differences = [max(each.ratio.value, 1 / each.ratio.value) - 1 for each in timings]
    retried = {each.case for each in (*first.measurements, *second.measurements) if each.details.attempt > 1}
    return Agreement(differences, outcomes, threshold, len(retried))


def disagreements(first: Run, second: Run, threshold: float) -> list[Pair]:
    return [pair for pair, timing in _compared(first, second, threshold).items() if timing.outcome != "same"]


def _compared(first: Run, second: Run, threshold: float) -> dict[Pair, Timing]:
    return {(row.impl, row.case): row.timing for row in judge(second, first, threshold).rows if row.timing}


def _faults(run: Run, prefix: str = "") -> Iterator[Finding]:
    for each in judge(all_gated(run), None).findings:
        if each.status != Status.PASSED:
            yield Finding(each.status, prefix + each.summary)


def _gaps(run: Run) -> Iterator[Finding]:
    found = gain_in(run, TILEGYM, MAMBA_SSM)
    grid, compared = [Case.parse(name) for name in BENCHMARK.cases()], found.points if found else {}
    if lacking := [case.name for case in grid if case not in compared]:
        points = f"{len(lacking)} of the {len(grid)} points ({listed(lacking, 2)})"
        yield Finding(Status.CANNOT_JUDGE, f"TileGym and mamba_ssm cannot be compared on {points}")
    if foreign := [case.name for case in compared if case not in grid]:
        yield Finding(Status.CANNOT_JUDGE, f"the run has {counted(len(foreign), 'case')} outside the published grid")


def _doubts(run: Run, threshold: float) -> Iterator[Finding]:
    for each in run.measurements:
        if doubt := unsteadiness(each, threshold):
            yield Finding(Status.NOISY, f"{each.impl} is inconclusive on {each.case}: {doubt}")


def _ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: list(LABELS).index(each.status))
