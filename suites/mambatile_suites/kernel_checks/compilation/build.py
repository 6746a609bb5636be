"""Compiling every row in worker processes, so that a compiler's crash or hang costs one row."""

from dataclasses import dataclass
from pathlib import Path

from mambatile.runtime.cute.toolchain import PREFIX
from mambatile.runtime.toolchain import compile_obstacle
from mambatile.runtime.workers import Pool, Worker, WorkerError, usable_cores
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.kernel_checks.compilation.launches import Source, compile_row, distinct_launches
from mambatile_suites.kernel_checks.compilation.resources import Reader, Resources, UnreadableError
from mambatile_suites.kernel_checks.compilation.targets import Row

COMPILE_SECONDS = 120.0
START_SECONDS = 180.0  # on top, for a worker to import torch and to probe the compiler
MOST_WORKERS = 12  # each holds torch and a compiler, about a gigabyte
SUFFIXES = (".tileirbc", ".cubin", ".log")


@dataclass(frozen=True)
class Failed:
    reason: str
    log: str


Outcome = Resources | Failed


def compile_all(source: Source, archs: list[int], export: Path | None, timeout: float) -> dict[Row, Outcome]:
    for arch in archs:
        if problem := compile_obstacle(arch):
            raise CannotJudgeError(str(problem))
    reader = Reader.find()
    if export:
        export.mkdir(parents=True, exist_ok=True)  # so that a bad folder fails before the work

    def build(worker: Worker, rows: list[Row]) -> Outcome:
        files: dict[str, bytes] = {}
        outcome: Outcome
        try:
            limit = timeout + START_SECONDS
            if export:  # first, because a report of a compiler's crash needs it
                files[".tileirbc"] = worker.call(
                    compile_row, source, rows[0], "tileir_bytecode", timeout, timeout=limit
                )
            files[".cubin"] = worker.call(compile_row, source, rows[0], "cubin", timeout, timeout=limit)
            outcome = reader.read(files[".cubin"], rows[0].arch)
            if rows[0].kernel.startswith(PREFIX) and (fault := reader.scheduling_fault(files[".cubin"], outcome)):
                outcome = Failed(fault, "")
        except WorkerError as error:
            if error.exception == "TimeoutError":
                worker.stop()  # cuTile ends tileiras, but not a ptxas that it started
            outcome = Failed(error.reason.splitlines()[0], error.log)
        except UnreadableError as error:
            outcome = Failed(str(error), "")
        if isinstance(outcome, Failed):
            files[".log"] = f"{outcome.reason}\n{outcome.log}".encode()
        if export:
            for row in rows:
                _keep(export / f"sm_{row.arch}" / row.case, row.kernel, files)
        return outcome

    with Pool(min(usable_cores(), MOST_WORKERS)) as pool, Progress("Compiling") as progress:
        groups = _plan(pool, source, archs)
        outcomes: dict[Row, Outcome] = {}
        for done, (rows, outcome) in enumerate(pool.map(build, groups), 1):
            assert not isinstance(outcome, WorkerError)
            outcomes |= dict.fromkeys(rows, outcome)
            progress.update(done, len(groups), str(rows[0]))
    return {row: outcomes[row] for row in sorted(outcomes)}


def _plan(pool: Pool, source: Source, archs: list[int]) -> list[list[Row]]:
    def ask(worker: Worker, arch: int) -> list[list[Row]]:
        return worker.call(distinct_launches, source, arch, timeout=START_SECONDS)

    groups = []
    for arch, found in pool.map(ask, archs):
        if isinstance(found, WorkerError):
            raise CannotJudgeError(
                f"The launchers fail for sm_{arch} before anything is compiled: {found.reason}\n{found.log}"
                "If the set-up is at fault, this names the cause: mambatile doctor"
            )
        if not found:
            raise CannotJudgeError(f"The launchers launch no kernel for sm_{arch}, so there is nothing to compile.")
        groups += found
    # Targets whose matmuls live in registers take longest, and must not leave one worker alone at the end.
    return sorted(groups, key=lambda rows: (rows[0].arch not in (80, 120), rows[0]))


def _keep(folder: Path, kernel: str, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for suffix in SUFFIXES:
        path = folder / (kernel + suffix)
        if files.get(suffix):
            path.write_bytes(files[suffix])
        else:  # an earlier export's cubin must not pass for this one's
            path.unlink(missing_ok=True)
