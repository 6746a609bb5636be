"""What a run was judged against. It is stored in the run file, so that `report` gives the same verdict anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from mambatile_suites.core.status import Status
from mambatile_suites.gate.baselines import Baseline
from mambatile_suites.gate.model import Run, Stage
from mambatile_suites.gate.runfile import (
    converted,
    document_of,
    parse_run,
    read_document,
    read_run,
    rewrite_header,
    write_document,
)
from mambatile_suites.gate.timing import THRESHOLD
from mambatile_suites.gate.verdict import REPLAY, Verdict, judge
from mambatile_suites.gate.wording import listed

KEY = "mambatile_comparison"


@dataclass(frozen=True)
class Comparison:
    base: Run | None
    threshold: float = THRESHOLD
    options: list[str] = field(default_factory=list)  # of `mambatile run`, that choose the baseline and configurations

    def judge(self, run: Run, accept: str | None = None) -> Verdict:
        return judge(run, self.base, self.threshold, accept=accept, replay=[*REPLAY, *self.options])

    def store(self, path: Path) -> None:
        document = read_document(path)
        stored = {"threshold": self.threshold, "options": self.options, "base": self.base and document_of(self.base)}
        write_document(path, document | {KEY: stored}, parse_run(document, path).header)


class _Stored(msgspec.Struct):
    base: dict[str, Any] | None
    threshold: Annotated[float, msgspec.Meta(gt=0, lt=100)]
    options: list[str]


def comparison_with(baseline: Baseline | None, threshold: float | None, more: Sequence[str] = ()) -> Comparison:
    options = [*(baseline.options() if baseline else []), *more]
    return Comparison(baseline.run if baseline else None, threshold or THRESHOLD, options)


def stored_comparison(document: dict[str, Any], path: Path) -> Comparison:
    """Return the comparison in a run file; one without a baseline if the file has none."""
    if KEY not in document:
        return Comparison(None)
    stored = converted(document[KEY], _Stored, path, KEY)
    return Comparison(None if stored.base is None else parse_run(stored.base, path), stored.threshold, stored.options)


BASELINE_STAGE = "baseline"


def require_baseline_in(path: Path, base: Run | None, accept: str) -> None:
    """Add a failed step to the run file if a gated case has no baseline."""
    run = read_run(path)
    untimed = [(skip.impl, skip.case) for skip in run.header.skipped if skip.kind == "interpreted"]
    if ungated := [f"{impl} on {case}" for impl, case in (*judge(run, base).without_baseline, *untimed)]:
        header = run.header
        where = f"{header.device.name} and the grid {header.grid}"
        summary = f"--require-baseline, but there is none for {listed(ungated) if base else where}"
        advice = "Merge the shards without that flag" if header.shard else "Review a run without that flag"
        notes = [f"{advice}, then: {accept}"]
        rewrite_header(
            path, replace(header, steps=[*header.steps, Stage(BASELINE_STAGE, Status.CANNOT_JUDGE, summary, notes)])
        )
