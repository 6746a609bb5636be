"""Telling "the machine moved" from "the code moved", by work that no change to the code can move."""

from dataclasses import dataclass
from statistics import median

from mambatile_suites.gate.interval import Ratio, Samples, ratio_of_medians
from mambatile_suites.gate.model import Calibration, Header, Measurement, Run
from mambatile_suites.gate.wording import percent


@dataclass(frozen=True)
class Drift:
    copy: Ratio
    matmul: Ratio
    threshold: float
    host: float | None = None  # the host's time for fixed calls, new over old

    @property
    def slowdown(self) -> float:
        """The largest factor that the machine is shown to have lost; 1 if it has lost none."""
        return max((each.value for each in (self.copy, self.matmul) if each.low > 1 + self.threshold), default=1.0)

    @property
    def speedup(self) -> float:
        """The least share of its time that the fixed work is shown to take now; 1 if it has not got faster."""
        limit = 1 / (1 + self.threshold)
        return min((each.value for each in (self.copy, self.matmul) if each.high < limit), default=1.0)

    @property
    def unclear(self) -> bool:
        """Whether the calibration is too noisy to show a slowdown or to rule one out."""
        return self.slowdown == 1 and max(self.copy.high, self.matmul.high) > 1 + 2 * self.threshold

    def __str__(self) -> str:
        moves = f"a fixed copy's time changed by {percent(self.copy.value)}"
        moves += f" and a fixed matmul's by {percent(self.matmul.value)}"
        if self.slowdown > 1 or self.speedup < 1:
            return f"The machine moved: {moves}. A baseline from this machine would be sharper."
        if self.unclear:
            return f"The calibration is too noisy to say whether the machine moved: {moves}."
        return f"The machine held still: {moves}."


def drift(new: Calibration | None, base: Calibration | None, threshold: float) -> Drift | None:
    if new is None or base is None or (new.copy_bytes, new.matmul_flops) != (base.copy_bytes, base.matmul_flops):
        return None
    return Drift(
        ratio_of_medians(Samples(new.copy_seconds), Samples(base.copy_seconds)),
        ratio_of_medians(Samples(new.matmul_seconds), Samples(base.matmul_seconds)),
        threshold,
        median(new.host_seconds) / median(base.host_seconds) if new.host_seconds and base.host_seconds else None,
    )


@dataclass(frozen=True)
class Group:
    """The measurements that one machine made now, and one machine in the baseline."""

    label: str  # which shards those are; empty where neither run was merged
    measurements: list[Measurement]
    drift: Drift | None


def machine_of(header: Header, case: str) -> tuple[int | None, Calibration | None]:
    """The number of the shard that measured a case, if the run has several, and its calibration."""
    for number, machine in enumerate(header.machines, 1):
        if case in machine.cases:
            return (number if len(header.machines) > 1 else None), machine.calibration
    return None, header.calibration


def copy_bandwidth(run: Run, case: str = "") -> float | None:
    """Bytes per second, read plus written, that the calibration reached on the machine that measured the case."""
    _, calibration = machine_of(run.header, case)
    if calibration is None or calibration.copy_bytes <= 0:
        return None
    return calibration.copy_bytes / median(calibration.copy_seconds)


def by_machine(new: Run, base: Run | None, threshold: float) -> list[Group]:
    if base is None:
        return [Group("", new.measurements, None)]
    groups: dict[str, Group] = {}
    for each in new.measurements:
        (now, ours), (then, theirs) = machine_of(new.header, each.case), machine_of(base.header, each.case)
        label = " against ".join([f"shard {now}"] * bool(now) + [f"the baseline's shard {then}"] * bool(then))
        if label not in groups:
            groups[label] = Group(label, [], drift(ours, theirs, threshold))
        groups[label].measurements.append(each)
    return list(groups.values())
