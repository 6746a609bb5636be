"""The compile check from end to end: compile, judge, show, and on request store."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mambatile.runtime.toolchain import cutile_has_wheel, find_tileiras
from mambatile_suites.core.status import CannotJudgeError, Status, worst
from mambatile_suites.gate.baselines import search_path
from mambatile_suites.gate.model import COMPILE, Stage
from mambatile_suites.kernel_checks.compilation.build import COMPILE_SECONDS, compile_all
from mambatile_suites.kernel_checks.compilation.judge import STATUS, Verdict, describe, judge, show_changes, show_table
from mambatile_suites.kernel_checks.compilation.launches import Source, built_in_launches
from mambatile_suites.kernel_checks.compilation.resources import Resources
from mambatile_suites.kernel_checks.compilation.stored import find_stored, read_stored, stored_path, write_stored
from mambatile_suites.kernel_checks.compilation.targets import MAIN_TARGET, TARGETS, Row
from mambatile_suites.stacks.current import current_stack

NO_WHEEL = "cuTile has no wheel for this platform, so no kernel was compiled."


@dataclass(frozen=True)
class CompileRequest:
    baselines: Path | None = None
    archs: list[int] = field(default_factory=lambda: list(TARGETS))
    export: Path | None = None
    timeout: float = COMPILE_SECONDS
    require_baseline: bool = False
    source: Source = built_in_launches
    with_table: bool = True


def compile_step(baselines: Path | None, verbose: bool = False) -> Stage:
    """For `mambatile run`, whose other steps go on even where this one cannot judge."""
    if not cutile_has_wheel():
        return _said(Stage(COMPILE, Status.PASSED, f"not run: {NO_WHEEL}"))
    try:
        return check(CompileRequest(baselines, [MAIN_TARGET], with_table=verbose))
    except CannotJudgeError as error:
        return _said(Stage(COMPILE, Status.CANNOT_JUDGE, "not run: the set-up is at fault", [str(error)]))


def check(request: CompileRequest) -> Stage:
    stack = current_stack().name
    stored, notes = _stored(request, stack)
    folder = f" --baselines {shlex.quote(str(request.baselines))}" if request.baselines else ""
    command = f'mambatile compile{folder} --accept --reason "..."'
    missing = f"Nothing is stored for the stack {stack}."
    if stored is None and request.require_baseline:
        raise CannotJudgeError(f"{missing} Review a run without --require-baseline, then: {command}")
    verdicts = _verdicts(request, stored)
    summary = _summary(verdicts)
    if stored is None:
        summary += "; resources not gated"
        notes.append(f"{missing} Registers, spills and instructions were not gated. To store these: {command}")
    elif any(verdict.kind in ("worse", "new", "vanished") for verdict in verdicts):
        notes.append(f"If these changes are intended: {command}")
    status = worst(STATUS[verdict.kind] for verdict in verdicts)
    _said(Stage(COMPILE, status, summary, notes))
    return Stage(COMPILE, status, summary, [*(describe(verdict) for verdict in verdicts if verdict.reasons), *notes])


def accept(request: CompileRequest, reason: str) -> Stage:
    """Show what changed, and store it. A kernel that does not compile is never accepted."""
    stack = current_stack().name
    verdicts = _verdicts(request, _stored(request, stack)[0])
    if any(verdict.kind == "failed" for verdict in verdicts):
        return _said(
            Stage(COMPILE, Status.FAILED, _summary(verdicts), ["Nothing was stored: every kernel must compile."])
        )
    tileiras = find_tileiras()
    assert tileiras  # it has just compiled
    rows = {verdict.row: verdict.outcome for verdict in verdicts if isinstance(verdict.outcome, Resources)}
    notes = []
    for arch in request.archs:
        path = stored_path(search_path(request.baselines)[0], stack, arch)
        write_stored(path, {row: used for row, used in rows.items() if row.arch == arch}, tileiras.build, reason)
        notes.append(f"Stored {path}")
    return _said(Stage(COMPILE, Status.PASSED, _summary(verdicts), notes))


def _stored(request: CompileRequest, stack: str) -> tuple[dict[Row, Resources] | None, list[str]]:
    """The stored rows of the requested targets, and remarks on them. One stored target gates the whole stack."""
    folders = search_path(request.baselines)
    paths = {arch: path for arch in TARGETS if (path := find_stored(folders, stack, arch))}
    if not paths:
        return None, []
    files = {arch: read_stored(path) for arch, path in paths.items() if arch in request.archs}
    tileiras = find_tileiras()
    others = {file.compiler for file in files.values() if tileiras and file.compiler != tileiras.build}
    notes = [f"The stored results come from another build of tileiras: {other}." for other in sorted(others)]
    return {row: used for arch, file in files.items() for row, used in file.rows(arch).items()}, notes


def _verdicts(request: CompileRequest, stored: dict[Row, Resources] | None) -> list[Verdict]:
    verdicts = judge(compile_all(request.source, request.archs, request.export, request.timeout), stored)
    if request.with_table:
        show_table(verdicts)
    show_changes(verdicts)
    return verdicts


def _summary(verdicts: list[Verdict]) -> str:
    kinds = Counter(verdict.kind for verdict in verdicts)
    launched = len(verdicts) - kinds["vanished"]
    targets = ", ".join(f"sm_{arch}" for arch in sorted({verdict.row.arch for verdict in verdicts}))
    counts = ", ".join(f"{kinds[kind]} {kind}" for kind in STATUS if kinds[kind] and kind != "not gated")
    return f"{launched - kinds['failed']} of {launched} kernels compiled for {targets}" + f": {counts}" * bool(counts)


def _said(step: Stage) -> Stage:
    print(f"Compile check: {step.summary}", *step.notes, sep="\n")
    return step
