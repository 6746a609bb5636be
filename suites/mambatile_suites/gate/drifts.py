"""Which calibration answers for which case. A merged run has one per shard, and so may its baseline."""

from dataclasses import dataclass
from statistics import median

from mambatile_suites.gate.machine import Drift, drift
from mambatile_suites.gate.model import Calibration, Header, Measurement, Run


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
