"""What a run was judged against. It is stored in the run file, so that `report` gives the same verdict anywhere."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.baselines import Baseline
from mambatile_suites.gate.decode import MalformedError, decoder, member, require
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import document_of, parse_run, read_document, write_document
from mambatile_suites.gate.timing import THRESHOLD
from mambatile_suites.gate.verdict import REPLAY, Verdict, judge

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


def comparison_with(baseline: Baseline | None, threshold: float | None, tuned: bool = False) -> Comparison:
    options = [*(baseline.options() if baseline else []), *["--tuned"] * tuned]
    return Comparison(baseline.run if baseline else None, threshold or THRESHOLD, options)


def stored_comparison(document: dict[str, Any], path: Path) -> Comparison:
    """Return the comparison in a run file; one without a baseline if the file has none."""
    if KEY not in document:
        return Comparison(None)
    try:
        base, threshold, options = (member(document[KEY], KEY, name) for name in ("base", "threshold", "options"))
        require(decoder(float)(threshold, f"{KEY}.threshold") > 0, threshold, f"{KEY}.threshold", "more than zero")
        if base is not None:
            member(base, f"{KEY}.base", "benchmarks")
        return Comparison(base and parse_run(base, path), threshold, decoder(list[str])(options, f"{KEY}.options"))
    except MalformedError as error:
        raise CannotJudgeError(f"{path}: {error}. Restore the file or measure again.") from None
