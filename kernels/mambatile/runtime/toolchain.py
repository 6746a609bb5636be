"""Why cuTile cannot compile or run for a GPU: one diagnosis for `doctor`, the fallback warning and errors."""

import os
import platform
import sys
from functools import cache
from importlib import import_module, metadata

from mambatile.runtime import cutile_internals
from mambatile.runtime.driver import driver_problem, find_driver
from mambatile.runtime.setup_fault import SetupFault, export_variable, pip_install, unset_variables
from mambatile.runtime.tileiras import (
    CHOICE,
    PIP_PACKAGES,
    UNKNOWN,
    Tileiras,
    default_tileiras,
    find_tileiras,
    pip_versions,
    release,
)

__all__ = ["CHOICE", "SetupFault", "Tileiras", "find_tileiras", "obstacle"]

OLDEST_ARCH = 80
TESTED_CUTILE = "1.5.0"
TESTED_TILEIRAS = "13.4.92"


@cache
def obstacle(arch: int) -> SetupFault | None:
    """Why cuTile cannot run on this architecture here. After None, cuTile compiles with `find_tileiras()`."""
    return compile_obstacle(arch) or driver_problem(find_driver())


@cache
def compile_obstacle(arch: int) -> SetupFault | None:
    """As `obstacle`, for compiling alone, which needs no driver."""
    problem = gpu_problem(arch) or cutile_problem() or tileiras_problem(arch)
    if not problem:
        apply_choice()
    return problem


@cache  # once, because it makes cuTile probe the compiler again
def apply_choice() -> None:
    """Make every cuTile kernel in this process compile with the tileiras that CUTILE_TILEIRAS_PATH names, if any."""
    tileiras = find_tileiras()
    if tileiras and tileiras.origin == CHOICE:
        cutile_internals.use_compiler(tileiras.path)


def cutile_builds() -> dict[str, str]:
    """Return the builds of cuTile and tileiras, which key a tuning record."""
    tileiras = find_tileiras()
    return {"cuda-tile": metadata.version("cuda-tile"), "tileiras": tileiras.build if tileiras else "none"}


def cutile_has_wheel() -> bool:
    return sys.platform == "linux" or (sys.platform == "win32" and platform.machine() == "AMD64")


def needed_release(arch: int) -> tuple[int, int]:
    return (13, 3) if arch // 10 == 9 else (13, 2)


def gpu_problem(arch: int) -> SetupFault | None:
    if arch >= OLDEST_ARCH:
        return None
    return SetupFault(
        f"cuTile needs an Ampere GPU (sm_{OLDEST_ARCH}) or a newer one, and this is sm_{arch}. "
        "Only the PyTorch backend runs on it.",
        export_variable("MAMBATILE_BACKEND", "torch"),
    )


@cache
def mixed_gpus_problem(arch: int, first_arch: int, index: int) -> SetupFault | None:
    """Why cuTile cannot launch on GPU `index`: before 1.6 it compiles for the first GPU, whichever one launches."""
    if arch == first_arch or release(version := metadata.version("cuda-tile")) >= (1, 6):
        return None
    return SetupFault(
        f"cuTile {version} compiles every kernel for cuda:0, which is sm_{first_arch}, and cuda:{index} is sm_{arch}. "
        "Upgrade it, or put this GPU first in CUDA_VISIBLE_DEVICES.",
        pip_install("--upgrade", "cuda-tile"),
    )


def cutile_problem() -> SetupFault | None:
    try:
        import_module("cuda.tile")
    except Exception as error:  # a broken extension raises more than ImportError
        return cutile_failure(f"{type(error).__name__}: {error}")
    return None


def cutile_failure(reason: str) -> SetupFault:
    if not cutile_has_wheel():
        return SetupFault(
            f"cuTile has no wheel for {platform.system()} on {platform.machine()}.",
            export_variable("MAMBATILE_BACKEND", "torch"),
        )
    return SetupFault(
        f"cuTile does not import: {reason.rstrip('.')}.",
        pip_install("--force-reinstall", f"cuda-tile=={TESTED_CUTILE}"),
    )


def tileiras_problem(arch: int) -> SetupFault | None:
    """Why the compiler is missing, broken, mismatched or too old for this architecture."""
    tileiras = find_tileiras()
    chosen = os.environ.get(CHOICE)
    if not chosen:
        return _judge(tileiras, arch)
    problem = _judge(tileiras, arch) if tileiras else SetupFault(f"{CHOICE} is {chosen}, which is not a program.", "")
    if problem is None or (tileiras and tileiras.toolkit_variables and _mismatch(tileiras)):
        return problem
    # No installation helps while the choice stands.
    then = _judge(default_tileiras(), arch)
    return SetupFault(problem.cause, unset_variables(CHOICE) + (f" && {then.fix}" if then else ""))


def tileiras_install() -> str:
    """pip's compiler comes first in cuTile's search, so this command overrides any other but a chosen one."""
    return pip_install("--force-reinstall", "--no-deps", *(f"{name}=={TESTED_TILEIRAS}" for name in PIP_PACKAGES))


def tileiras_replacement() -> str:
    """The command that puts the tested compiler in the place of the present one."""
    return (f"{unset_variables(CHOICE)} && " if os.environ.get(CHOICE) else "") + tileiras_install()


def _judge(tileiras: Tileiras | None, arch: int) -> SetupFault | None:
    install = tileiras_install()
    if tileiras is None:
        return SetupFault(
            pip_fault() or "tileiras, cuTile's compiler, is not among pip's packages, on PATH or in a CUDA toolkit.",
            install,
        )
    it = f"tileiras {tileiras.version} ({tileiras.path}, from {tileiras.origin})"
    passed_over = f" {fault}" if tileiras.origin not in ("pip", CHOICE) and (fault := pip_fault()) else ""
    if tileiras.version == UNKNOWN:
        return SetupFault(
            f"{tileiras.path} (from {tileiras.origin}) does not answer --version as tileiras does.", install
        )
    if release(tileiras.version) < (needed := needed_release(arch)):
        return SetupFault(f"{it} is too old: sm_{arch} needs {needed[0]}.{needed[1]} or newer.{passed_over}", install)
    if tileiras.archs and arch not in tileiras.archs:
        known = ", ".join(f"sm_{known}" for known in tileiras.archs)
        return SetupFault(f"{it} does not know sm_{arch}, only {known}.", pip_install("--upgrade", *PIP_PACKAGES))
    if not (mismatch := _mismatch(tileiras)):
        return None
    cause = f"{it} is mismatched: it {mismatch}. All three must be of one CUDA release."
    if variables := tileiras.toolkit_variables:
        why = f"It looks there because {variables[0]} is set to '{os.environ[variables[0]]}'."
        # A compiler that was found through the variable would be lost with it.
        spare = [variable for variable in variables if variable != tileiras.origin]
        return SetupFault(f"{cause} {why}", unset_variables(*spare) if variables[0] in spare else install)
    return SetupFault(cause + passed_over, install)


def _mismatch(tileiras: Tileiras) -> str:
    """Only what is certain: a part whose version cannot be read gets the benefit of the doubt."""
    faults = []
    for part in tileiras.parts:
        if part.path is None:
            faults.append(f"finds no {part.name} under {tileiras.toolkit}")
        elif part.version != UNKNOWN and release(part.version) != release(tileiras.version):
            faults.append(f"loads {part.name} {part.version} ({part.path})")
    return " and ".join(faults)


def pip_fault() -> str | None:
    """Why cuTile passes over the tileiras that pip installed, given that it does."""
    versions = pip_versions()
    if PIP_PACKAGES[0] not in versions:
        return None
    listed = ", ".join(f"{package} {versions.get(package, 'absent')}" for package in PIP_PACKAGES)
    if len({release(versions.get(package, "")) for package in PIP_PACKAGES}) > 1:
        return f"cuTile ignores pip's tileiras, because its packages are mismatched: {listed}."
    return f"pip's tileiras is missing from where cuTile looks, though its packages are installed: {listed}."
