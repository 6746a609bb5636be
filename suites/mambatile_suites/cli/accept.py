"""`mambatile accept`: make a run the baseline for its GPU, stack and grid."""

import hashlib
import sys
import tempfile
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from filelock import FileLock

from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.core.status import CannotJudgeError, Status, worst
from mambatile_suites.gate import comparison
from mambatile_suites.gate.acceptance import bests, dropped, objections, regressions
from mambatile_suites.gate.baselines import Baseline, Lookup, baseline_path, own
from mambatile_suites.gate.model import Acceptance, Run
from mambatile_suites.gate.runfile import DEFAULT_RUN, parse_run, read_document, read_run, write_document
from mambatile_suites.gate.verdict import judge, restrict
from mambatile_suites.gate.wording import counted, listed, one_line


def command(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="The run file to accept.")] = DEFAULT_RUN,
    reason: Annotated[str, typer.Option(help="Why the baseline moves. It is stored in the baseline.")] = "",
    baselines: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to store it in.", show_default="the project's, or ./baselines"),
    ] = None,
    allow_fewer: Annotated[
        bool, typer.Option("--allow-fewer", help="Replace a baseline that has measurements which this run lacks.")
    ] = False,
    allow_slower: Annotated[
        bool, typer.Option("--allow-slower", help="Store a run that is worse than the best one accepted so far.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say whether the run, or shard, is right, complete and steady.")
    ] = False,
    threshold: Threshold = DEFAULT_THRESHOLD,
) -> Status:
    """Make a run the baseline of its GPU, stack and grid, unless it is wrong, incomplete, inconclusive or slower."""
    share = parse_threshold(threshold)
    if not dry_run and not reason.strip(". \t\r\n"):
        raise CannotJudgeError('--reason says nothing. Say why the baseline moves: --reason "first run on this GPU".')
    document = read_document(path)
    run = parse_run(document, path)
    if found := list(objections(replace(run, header=replace(run.header, shard=None)) if dry_run else run, share)):
        reasons = listed([one_line(text) for _, text in found], most=3)
        print(f"error: {path} cannot be a baseline: {reasons}. Nothing was written.", file=sys.stderr)
        return worst(status for status, _ in found)
    if dry_run:
        print(f"{path} is right, complete and steady. Nothing was written.")
        return Status.PASSED

    target = baseline_path(baselines or own(), run.header.device.name, run.header.stack.name, run.header.grid)
    with _turn(target):
        previous = _previous(run, baselines)
        lost = _lost(run, target, previous)
        if lost and not allow_fewer:
            raise CannotJudgeError(
                f"{path} lacks {counted(len(lost), 'measurement')} of the present baseline: {listed(lost, 3)}. "
                "Measure the whole grid, or drop them on purpose with --allow-fewer."
            )
        worse = regressions(run, previous.run, share) if previous else {}
        if previous and worse and not allow_slower:
            print(
                one_line(
                    f"error: against the best run accepted into {previous.path}, {listed([*worse.values()], 3)}. "
                    "Nothing was written. If that is intended, add --allow-slower."
                ),
                file=sys.stderr,
            )
            return Status.FAILED
        remembered = bests(run, previous.run, set(worse)) if previous else [None] * len(run.measurements)
        for benchmark, best in zip(document["benchmarks"], remembered, strict=True):
            benchmark["extra_info"]["best"] = best and asdict(best)
        document.pop(comparison.KEY, None)
        accepted = Acceptance(reason.strip(), datetime.now(UTC).isoformat(timespec="seconds"))
        write_document(target, document, replace(run.header, accepted=accepted))
    if previous:
        headline = judge(run, restrict(previous.run, run.header.planned), share).headline
        print(f"Against the previous baseline: {headline}")
    if lost:
        print(f"Dropped: {listed(lost)}.")
    print(f"Accepted {counted(len(run.measurements), 'measurement')} as {target}")
    return Status.PASSED


def _turn(target: Path) -> FileLock:
    """Return the lock on a baseline. Its file is a temporary one, so that none is left to be committed."""
    name = hashlib.sha256(bytes(target.resolve())).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"mambatile-accept-{name}.lock"))


def _previous(run: Run, baselines: Path | None) -> Baseline | None:
    """Return the baseline that gates this run until now. It may be a shipped one, or another stack's."""
    try:
        return None if baselines and not baselines.exists() else Lookup(baselines).find(run.header, whole=True)
    except CannotJudgeError as error:
        raise CannotJudgeError(f"The present baseline is unreadable; to replace it, delete it first. {error}") from None


def _lost(run: Run, target: Path, previous: Baseline | None) -> list[str]:
    """Return what the run lacks of the baseline that it overwrites, or else of a shipped one that it hides."""
    hidden = previous.run if previous and previous.path.parent.name == target.parent.name else None
    replaced = read_run(target) if target.is_file() else hidden
    return [one_line(f"{impl} on {case}") for impl, case in dropped(run, replaced)] if replaced else []
