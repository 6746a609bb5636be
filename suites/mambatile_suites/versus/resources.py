"""What the compiler makes of the kernels on each side. It explains and does not gate: the times decide."""

import tempfile
from pathlib import Path

from mambatile_suites.core.progress import Progress
from mambatile_suites.core.status import Status
from mambatile_suites.gate.model import Device, Run, Stage
from mambatile_suites.gate.why import usage
from mambatile_suites.gate.wording import listed
from mambatile_suites.kernel_checks.compilation.judge import describe, judge
from mambatile_suites.kernel_checks.compilation.resources import Resources
from mambatile_suites.kernel_checks.compilation.stored import read_stored
from mambatile_suites.kernel_checks.compilation.targets import TARGETS, Row
from mambatile_suites.versus.sides import Side

NAME = "compiled resources"
WITHOUT_GPU = 90


def compare_usage(after: Run, before: Run) -> Stage | None:
    """Of the kernels that ran. None unless both sides recorded them, which takes a GPU."""
    earlier = {(each.impl, each.case): each.details.kernel_usage for each in before.measurements}
    compared, changed = 0, dict[str, list[str]]()
    for each in after.measurements:
        then = earlier.get((each.impl, each.case), {})
        for name, now in each.details.kernel_usage.items() if then else []:
            compared += 1
            if now != then.get(name):
                changed.setdefault(f"{each.impl} {name}: {usage(now, then.get(name))}", []).append(each.case)
    notes = [f"changed: {what} ({listed(cases, 1)})" for what, cases in changed.items()]
    summary = f"{sum(map(len, changed.values()))} of the {compared} kernels that ran changed"
    return Stage(NAME, Status.PASSED, summary, notes) if compared else None


def compare_resources(sides: tuple[Side, Side], device: Device) -> Stage:
    """Of our kernels in the compile check, which needs no GPU."""
    arch = int(device.capability.replace(".", "")) if device.capability else WITHOUT_GPU
    if arch not in TARGETS:
        return Stage(NAME, Status.PASSED, f"not compared: the compile check has no target sm_{arch}")
    rows = []
    with Progress(f"Compiling for sm_{arch}", len(sides)) as progress:
        for side in sides:
            rows.append(_compiled(side, arch))
            progress.advance(side.name)
            if not rows[-1]:
                return Stage(NAME, Status.PASSED, f"not compared: `mambatile compile` fails for {side.name}")
    changed = [describe(verdict) for verdict in judge(dict(rows[1]), rows[0]) if verdict.reasons]
    return Stage(NAME, Status.PASSED, f"{len(changed)} of {len(rows[1])} kernels changed on sm_{arch}", changed)


def _compiled(side: Side, arch: int) -> dict[Row, Resources]:
    with tempfile.TemporaryDirectory() as folder:
        side.mambatile("compile", f"--target=sm_{arch}", "--baselines", folder, "--accept", "--reason=versus")
        return {
            row: used for path in Path(folder).rglob("*.json") for row, used in read_stored(path).rows(arch).items()
        }
