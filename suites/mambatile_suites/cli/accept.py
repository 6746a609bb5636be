"""`mambatile accept`: make a run the baseline for its GPU, stack and grid."""

import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.gate.acceptance import dropped, objections
from mambatile_suites.gate.baselines import LOCAL, baseline_path, find_baseline
from mambatile_suites.gate.model import Acceptance, Run
from mambatile_suites.gate.runfile import DEFAULT_RUN, parse_run, read_document, read_run, write_document
from mambatile_suites.gate.verdict import judge, restrict
from mambatile_suites.gate.wording import counted, listed, one_line
from mambatile_suites.status import CannotJudgeError, Status, worst


def command(
    reason: Annotated[str, typer.Option(help="Why the baseline moves. It is stored in the baseline.")],
    path: Annotated[Path, typer.Argument(metavar="RUN", help="The run file to accept.")] = DEFAULT_RUN,
    baselines: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to store it in.", show_default=str(LOCAL))
    ] = None,
    allow_fewer: Annotated[
        bool, typer.Option("--allow-fewer", help="Replace a baseline that has measurements which this run lacks.")
    ] = False,
    threshold: Threshold = DEFAULT_THRESHOLD,
) -> Status:
    """Make a run the baseline for its GPU, stack and grid, unless it is wrong, incomplete or inconclusive."""
    share = parse_threshold(threshold)
    if not reason.strip(". \t\r\n"):
        raise CannotJudgeError('--reason says nothing. Say why the baseline moves: --reason "first run on this GPU".')
    document = read_document(path)
    run = parse_run(document, path)
    if found := list(objections(run, share)):
        reasons = listed([one_line(text) for _, text in found], most=3)
        print(f"error: {path} cannot be a baseline: {reasons}. Nothing was written.", file=sys.stderr)
        return worst(status for status, _ in found)

    key = run.header.device.name, run.header.stack.name, run.header.grid
    # A new local baseline hides a shipped one, so that counts as replacing it too.
    previous_path = find_baseline(baselines, *key)
    previous = _read_previous(previous_path) if previous_path else None
    lost = [one_line(f"{impl} on {case}") for impl, case in dropped(run, previous)] if previous else []
    if lost and not allow_fewer:
        raise CannotJudgeError(
            f"{path} lacks {counted(len(lost), 'measurement')} that {previous_path} has: {listed(lost, 3)}. "
            "Measure the whole grid, or drop them on purpose with --allow-fewer."
        )

    target = baseline_path(baselines or LOCAL, *key)
    accepted = Acceptance(reason.strip(), datetime.now(UTC).isoformat(timespec="seconds"))
    write_document(target, document, replace(run.header, accepted=accepted))
    if previous:
        print(f"Against the previous baseline: {judge(run, restrict(previous, run.header.planned), share).headline}")
    if lost:
        print(f"Dropped: {listed(lost)}.")
    print(f"Accepted {counted(len(run.measurements), 'measurement')} as {target}")
    return Status.PASSED


def _read_previous(path: Path) -> Run:
    try:
        return read_run(path)
    except CannotJudgeError as error:
        raise CannotJudgeError(f"The present baseline is unreadable; to replace it, delete it first. {error}") from None
