"""`--require-baseline`: speed that nothing gates is no pass."""

from dataclasses import replace
from pathlib import Path

from mambatile_suites.core.status import Status
from mambatile_suites.gate.model import Run, Step
from mambatile_suites.gate.runfile import read_run, rewrite_header
from mambatile_suites.gate.verdict import judge
from mambatile_suites.gate.wording import listed

STEP = "baseline"


def require_baseline_in(path: Path, base: Run | None, accept: str) -> None:
    """Add a failed step to the run file if a gated case has no baseline."""
    run = read_run(path)
    if ungated := [f"{impl} on {case}" for impl, case in judge(run, base).without_baseline]:
        header = run.header
        where = f"{header.device.name} and the grid {header.grid}"
        summary = f"--require-baseline, but there is none for {listed(ungated) if base else where}"
        advice = "Merge the shards without that flag" if header.shard else "Review a run without that flag"
        notes = [f"{advice}, then: {accept}"]
        rewrite_header(path, replace(header, steps=[*header.steps, Step(STEP, Status.CANNOT_JUDGE, summary, notes)]))
