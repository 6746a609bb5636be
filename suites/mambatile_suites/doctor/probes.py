"""What `doctor` does in a child process, where an import error, a crash or a hang is only a finding."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from mambatile.runtime import cutile_internals, toolchain
from mambatile.runtime.cute import toolchain as cute_toolchain
from mambatile.runtime.setup_fault import SetupFault

BACKEND = "MAMBATILE_BACKEND"


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None  # the CUDA that it was built for
    gpus: int
    warnings: str  # what it said while looking for them


def probe_torch() -> Torch:
    import torch

    torch.ones(2).sum().item()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Torch(str(torch.__version__), torch.version.cuda, gpus, " ".join(str(each.message) for each in said))


def probe_cutile() -> tuple[str, Path | None]:
    """cuTile's version, and the compiler that it says it will run."""
    _forget_cached_kernels()
    import cuda.tile as ct
    import cuda.tile.compilation  # noqa: F401 - cuTile loads most of itself on first use

    toolchain.apply_choice()
    try:
        return ct.__version__, cutile_internals.compiler_path()
    except FileNotFoundError:
        return ct.__version__, None


def probe_cute() -> SetupFault | None:
    return cute_toolchain.obstacle()


def probe_backend(device_name: str) -> tuple[str | None, str]:
    """Ask backend selection itself what it picks on this device, and why. None: a call raises."""
    _forget_cached_kernels()
    import torch

    from mambatile.runtime.backends import (
        NAMES,
        TORCH,
        Backend,
        BackendUnavailableError,
        FallbackWarning,
        choose,
        cute_obstacle,
        cutile_obstacle,
        gpu_obstacle,
    )

    device = torch.device(device_name)
    # As an operator has them, with nothing to compute.
    backends = {name: Backend(name, id, unavailable=cutile_obstacle) for name in NAMES if name not in ("auto", TORCH)}
    backends |= {"cute": Backend("cute", id, unavailable=cute_obstacle), TORCH: Backend(TORCH, id)}
    try:
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            backend = choose(backends, None, device, None).name
    except BackendUnavailableError as error:
        return None, str(error)
    if (os.environ.get(BACKEND) or "auto") != "auto":
        return backend, f"{BACKEND} is {os.environ[BACKEND]}."
    if device.type != "cuda":
        return backend, "cuTile needs a GPU."
    if backend == "cute":
        return backend, "It takes the scan and prefill in 16 bits wherever it is the faster, and cuTile takes the rest."
    problem = gpu_obstacle(device)
    return backend, f"It is the fallback. {problem.cause}" if problem else "cuTile can run on this GPU."


def compile_kernel(arch: int) -> None:
    _forget_cached_kernels()
    import torch

    from mambatile.runtime.export import export
    from mambatile_suites.doctor.small_kernel import product_launch

    launch, _ = product_launch(torch.device("cpu"))
    if not export(launch, arch, "cubin").startswith(b"\x7fELF"):
        raise RuntimeError("the compiler's output is not a cubin")


def run_kernel(device_name: str) -> None:
    _forget_cached_kernels()
    import torch

    from mambatile.runtime.launch import run
    from mambatile_suites.doctor.small_kernel import product_launch

    toolchain.apply_choice()
    device = torch.device(device_name)
    launch, expected = product_launch(device)
    run([launch], device)
    if wrong := int((launch.arguments[-1].cpu() != expected).sum()):
        raise RuntimeError(f"{wrong} of {expected.numel()} results are wrong")


def _forget_cached_kernels() -> None:
    """A cubin in cuTile's disk cache would hide a compiler that has broken since. cuTile reads this on import."""
    os.environ["CUDA_TILE_CACHE_DIR"] = "off"
