"""Why CuTe DSL cannot compile our Hopper kernels: one diagnosis for `doctor`, the notice of `auto` and errors."""

import sys
from functools import cache
from importlib import import_module, metadata

from mambatile.runtime.setup_fault import SetupFault, export_variable, pip_install
from mambatile.runtime.tileiras import release

ARCH, TARGET = 90, "sm_90a"
PREFIX = "hopper_"  # of our kernels' names
DSL, FFI = "nvidia-cutlass-dsl", "apache-tvm-ffi"
TESTED = "4.6.3"
PACKAGES = (DSL, f"{DSL}-libs-cu12", f"{DSL}-libs-cu13", FFI)


@cache
def builds() -> dict[str, str]:
    """Return the versions of the installed packages that a compiled kernel depends on."""
    return {name: found.version for name in PACKAGES for found in list(metadata.distributions(name=name))[:1]}


@cache
def install_problem() -> SetupFault | None:
    """Return what is missing or too old. It imports nothing."""
    if sys.platform != "linux":
        return SetupFault("CuTe DSL has wheels only for Linux.", export_variable("MAMBATILE_BACKEND", "cutile"))
    if missing := [name for name in (DSL, FFI) if name not in builds()]:
        return SetupFault(f"CuTe DSL is not installed: {' and '.join(missing)} cannot be found.", _install())
    if release(builds()[DSL]) < release(TESTED):
        return SetupFault(f"CuTe DSL {builds()[DSL]} is too old: our kernels need {TESTED} or newer.", _install())
    return None


@cache
def obstacle() -> SetupFault | None:
    """As `install_problem`, and also if it does not import."""
    if problem := install_problem():
        return problem
    try:
        import_module("cutlass.cute")
        import_module("tvm_ffi")
    except Exception as error:  # a broken extension raises more than ImportError
        return import_failure(f"{type(error).__name__}: {error}")
    return None


def compiler_options() -> str:
    """CuTe DSL 4.9 warns of each signed `%` unless it is told which of its two meanings to keep."""
    semantics = " --divmod-semantics=legacy" * (release(builds()[DSL]) >= release("4.9"))
    return f"--gpu-arch {TARGET} --enable-tvm-ffi{semantics}"


def import_failure(reason: str) -> SetupFault:
    return SetupFault(f"CuTe DSL does not import: {reason.rstrip('.')}.", _install("--force-reinstall"))


def _install(*options: str) -> str:
    return pip_install(*options, f"{DSL}[cu13]=={TESTED}", FFI)
