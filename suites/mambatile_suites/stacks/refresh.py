"""Writing each shipped stack's two locks from its `.in` file, with uv."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from mambatile_suites.stacks.locks import FOLDER, Flavour, Pin, lock_path, read_lock
from mambatile_suites.stacks.plan import PEER_VERSIONS, project_requirements

# No header: it would hold this machine's paths. No hashes: they would shut out torch's CPU builds.
COMPILE = ("pip", "compile", "--quiet", "--universal", "--python-version=3.11", "--no-header", "--no-annotate")


def refresh_locks(root: Path, uv: Callable[..., object]) -> None:
    """`uv(*arguments)` runs uv, and raises if it fails."""
    needs = project_requirements(root)
    for source in sorted(FOLDER.glob("*.in")):
        everything = resolve(needs, source, uv)
        without_torch = resolve([line for line in needs if not line.startswith("torch")], source, uv)
        peers = [pin for pin in read_lock(source) if pin.name in PEER_VERSIONS]
        for flavour, lines in lock_lines(everything, without_torch, peers).items():
            header = f"# Written by `nox -s lock` from {source.name} and pyproject.toml. See docs/stacks.md."
            lock_path(source.stem, flavour).write_text("\n".join([header, *lines, ""]), "utf-8", newline="\n")


def resolve(needs: list[str], source: Path, uv: Callable[..., object]) -> list[Pin]:
    with tempfile.TemporaryDirectory() as scratch:
        wanted, found = Path(scratch, "wanted.in"), Path(scratch, "found.txt")
        wanted.write_text("\n".join(needs), encoding="utf-8")
        uv(*COMPILE, str(wanted), f"--constraints={source}", f"--output-file={found}")
        return read_lock(found)


def lock_lines(everything: list[Pin], without_torch: list[Pin], peers: list[Pin]) -> dict[Flavour, list[str]]:
    """The CPU lock is the GPU lock less the NVIDIA packages that torch alone asks for."""
    ours = {pin.name for pin in without_torch}
    cpu = [pin.line for pin in everything if pin.name in ours or not pin.name.startswith(("nvidia-", "cuda-"))]
    # `===` refuses 2.13.0+cpu, which pip prefers to 2.13.0 wherever it finds both.
    gpu = [pin.line.replace("==", "===", 1) if pin.name == "torch" else pin.line for pin in everything]
    tail = ["# The peers: nox installs these last, without their dependencies."]
    tail += [f"{pin.line} ; sys_platform == 'linux'" for pin in peers]
    return {"gpu": gpu + tail, "cpu": cpu + tail}
