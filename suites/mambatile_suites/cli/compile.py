"""`mambatile compile`."""

from pathlib import Path
from typing import Annotated

import typer

from mambatile.runtime.toolchain import cutile_has_wheel
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.kernel_checks.compilation import step
from mambatile_suites.kernel_checks.compilation.build import COMPILE_SECONDS
from mambatile_suites.kernel_checks.compilation.targets import TARGETS, parse_targets

TARGET_HELP = f"One of {', '.join(f'sm_{arch}' for arch in TARGETS)}; repeatable. Default: all."
LONGEST_TIMEOUT = 86400


def command(
    target: Annotated[list[str] | None, typer.Option(help=TARGET_HELP)] = None,
    export: Annotated[Path | None, typer.Option(help="Keep the cubins and the Tile IR bytecode here.")] = None,
    baselines: Annotated[Path | None, typer.Option(help="Default: ./baselines, then the shipped ones.")] = None,
    require_baseline: Annotated[bool, typer.Option("--require-baseline", help="Exit 2 if nothing is stored.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Store the results as this stack's baseline.")] = False,
    reason: Annotated[str, typer.Option(help="Why they are accepted; stored with them.")] = "",
    timeout: Annotated[float, typer.Option(help="Seconds that the compiler gets for one kernel.")] = COMPILE_SECONDS,
) -> Status:
    """Compile every kernel for five GPU targets, with no GPU, and gate spills and tensor-core instructions."""
    archs = parse_targets(target or [])
    if accept != bool(reason.strip()):
        raise CannotJudgeError('--accept and --reason go together: mambatile compile --accept --reason "why"')
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise CannotJudgeError(f"--timeout is {timeout:g}; give more than 0 seconds and at most {LONGEST_TIMEOUT}.")
    if baselines and not baselines.is_dir() and (baselines.exists() or not accept):
        raise CannotJudgeError(f"--baselines is {baselines}, which is not a folder. --accept makes a new one.")
    if baselines:
        baselines.mkdir(parents=True, exist_ok=True)
    if not cutile_has_wheel():
        raise CannotJudgeError(f"{step.NO_WHEEL} Run the compile check on Linux.")
    request = step.CompileRequest(baselines, archs, export, timeout, require_baseline)
    return Status((step.accept(request, reason.strip()) if accept else step.check(request)).status)
