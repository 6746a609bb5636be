"""`--confirm`: a case that a stored baseline calls slower takes turns with that baseline's commit."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.model import Confirmation, Stage
from mambatile_suites.gate.runfile import parse_run, read_document, write_document
from mambatile_suites.gate.verdict import Verdict, judge
from mambatile_suites.gate.wording import counted, listed, one_line
from mambatile_suites.versus.sides import HERE, Code, open_side, take_turns

STEP = "confirm"


def confirm(path: Path, verdict: Verdict, options: list[str], baseline: Path | None) -> None:
    """Add a confirmation to each suspect in the run file. Where there can be none, say why: the verdict then stands."""
    if not verdict.base or not verdict.suspects:
        return
    document = read_document(path)
    run = parse_run(document, path)
    try:
        commit = _commit_of(verdict, run.header.stack.name)
        impls, cases = (list(dict.fromkeys(names)) for names in zip(*verdict.suspects, strict=True))
        print(f"Interleaving runs with the baseline's commit, {commit[:12]}: {listed(cases)}", flush=True)
        asked = [*options, *(f"--impl={impl}" for impl in impls), *(f"--case={case}" for case in cases)]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            code = Code(impls)
            sides = open_side(commit, Path(scratch, "base"), code), open_side(HERE, Path(scratch), code)
            before, after = take_turns(sides, asked, Path(scratch), baseline)
        result = judge(after, before, verdict.threshold)
        rows = {(row.impl, row.case): row for row in result.rows}
        for each, benchmark in zip(run.measurements, document["benchmarks"], strict=True):
            row = rows.get(pair := (each.impl, each.case))
            if pair in verdict.suspects and row and row.timing:
                clean = not any((found.impl, found.case) == pair for found in result.findings)
                ratio = row.timing.ratio
                confirmation = Confirmation(
                    commit, verdict.threshold, row.timing.outcome, ratio.value, ratio.low, ratio.high, clean
                )
                benchmark["extra_info"]["rematch"] = asdict(confirmation)
        summary = f"{counted(len(cases), 'case')} interleaved with commit {commit[:12]}. {result.headline}"
    except CannotJudgeError as error:
        summary = one_line(f"not done: {error}")
    step = Stage(STEP, Status.PASSED, summary)
    write_document(path, document, replace(run.header, steps=[*run.header.steps, step]))


def _commit_of(verdict: Verdict, stack: str) -> str:
    assert verdict.base
    header = verdict.base.header
    if header.stack.name != stack:
        raise CannotJudgeError("the baseline is of another stack, which its commit alone would not bring back")
    if header.commit.id is None or header.commit.dirty:
        raise CannotJudgeError("the baseline was not measured on a clean commit")
    return header.commit.id
