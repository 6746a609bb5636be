"""From a request to the pip calls that install it. Decides only: nothing here installs."""

import hashlib
import sys
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement

from mambatile_reference.peers import PEERS
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.stacks.locks import DEFAULT, Flavour, Pin, lock_names, lock_path, read_lock
from mambatile_suites.stacks.request import ENGINES, StackRequest

LATEST = "latest"
FILES = "files"  # no torch: enough for the commands that read run files alone
FILES_NEED = ["filelock", "jinja2", "msgspec", "numpy", "packaging", "rich", "typer"]
PEER_VERSIONS = {peer.distribution: peer.version for peer in PEERS.values()}
COMPILED = {peer.distribution for peer in PEERS.values() if peer.is_compiled}
OPTIONAL = COMPILED | {peer.distribution for peer in PEERS.values() if peer.is_engine}  # by --with, or by a lock's line


@dataclass(frozen=True)
class Command:
    """One `pip install`."""

    title: str
    requirements: list[str]
    options: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    name: str  # of the environment's folder
    steps: list[Command]
    floating: bool  # the same steps may install something else tomorrow, so they run every time


def make_plan(request: StackRequest, flavour: Flavour, root: Path) -> Plan:
    overrides, python = request.overrides, f"py{sys.version_info.major}.{sys.version_info.minor}"
    if request.stack == FILES:
        if overrides:
            raise CannotJudgeError(f"--stack {FILES} runs no kernel, so it cannot go with --with.")
        locked = limits(read_lock(lock_path(DEFAULT, "cpu")), set())
        return Plan(
            f"{FILES}-{python}", [Command("what judging needs", FILES_NEED, constraints=locked)], floating=False
        )
    # Another torch brings other CUDA libraries. Leave the stack's own out, rather than download both.
    own_torch = "torch" in overrides
    left_out = {"mambatile", *PEER_VERSIONS, *(["torch"] if own_torch else [])}
    needs = [line for line in project_requirements(root) if Requirement(line).name not in left_out]
    peers = {peer: f"{peer}=={version}" for peer, version in PEER_VERSIONS.items() if peer not in OPTIONAL}
    name, pins = request.stack, list[Pin]()

    if name == LATEST:
        peers = {peer: peer for peer in peers}
        steps = [Command("the newest versions", needs, ["--upgrade", "--upgrade-strategy=eager"])]
    elif name in lock_names():
        lock = lock_path(name, "cpu" if own_torch else flavour)
        pins = read_lock(lock)
        # Where pip finds no CPU build of torch it takes the CUDA build, which does not import without its
        # libraries. So pip follows dependencies, and the GPU lock holds those to exact versions too.
        title = f"{lock.name} (torch's CUDA build, where pip takes it, is about 3 GB)"
        steps = [Command(title, lines(pins, left_out), constraints=limits(read_lock(lock_path(name, "gpu")), left_out))]
    elif Path(name).is_file():
        name, pins = f"file-{digest(str(Path(name).resolve()))}", read_lock(Path(name))
        steps = [
            Command(request.stack, lines(pins, left_out), ["--no-deps"]),
            Command("what mambatile needs and that lock lacks", needs, constraints=limits(pins, left_out)),
        ]
    else:
        choices = ", ".join([*lock_names(), LATEST, ENGINES, FILES])
        raise CannotJudgeError(f"--stack {name!r} is neither a stack nor a file. Give {choices}, or a lock's path.")

    # One call each, torch first, so that a Triton can be forced on a torch that asks for another.
    for pin in sorted(overrides.values(), key=lambda pin: pin.name != "torch"):
        if pin.name not in PEER_VERSIONS:
            steps.append(Command(pin.line, [pin.line]))
    peers |= {pin.name: pin.line for pin in (*pins, *overrides.values()) if pin.name in PEER_VERSIONS and pin.applies}
    if sys.platform == "linux":  # the peers need Triton or CUDA
        steps += [peer_step(peer, line) for peer, line in peers.items()]
    steps.append(Command("mambatile", [f"--editable {root.as_uri()}"], ["--no-deps", "--no-build-isolation"]))

    parts = [name, flavour, python]
    if overrides:
        parts.append(f"with-{digest(*sorted(pin.line for pin in overrides.values()))}")
    floating = name == LATEST or any(pin.version is None for pin in (*pins, *overrides.values()))
    return Plan("-".join(parts), [step for step in steps if step.requirements], floating)


def peer_step(name: str, line: str) -> Command:
    """A peer comes without its dependencies: they are gigabytes, and its Mamba-2 kernels import none that we lack."""
    step = Command(name, [line], ["--no-deps", "--upgrade"])
    if name in COMPILED:  # against the stack's torch, so that wheel must stay out of the user's pip cache
        return replace(step, options=[*step.options, "--no-build-isolation", "--no-cache-dir"])
    if name != "mamba-ssm":
        return step
    # Its setup.py imports torch. We skip its CUDA extension, so the wheel must stay out of the user's pip cache.
    options = [*step.options, "--no-build-isolation", "--no-cache-dir"]
    return replace(step, options=options, variables={"MAMBA_SKIP_CUDA_BUILD": "TRUE", "MAMBA_FORCE_BUILD": "TRUE"})


def project_requirements(root: Path) -> list[str]:
    """The dependencies and the development tools, as pyproject.toml gives them."""
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    return [*project["project"]["dependencies"], *project["dependency-groups"]["dev"]]


def lines(pins: list[Pin], left_out: set[str]) -> list[str]:
    return [pin.line for pin in pins if pin.applies and pin.name not in left_out]


def limits(pins: list[Pin], left_out: set[str]) -> list[str]:
    """The pins as constraints, in which pip allows no extras, and `==` admits any build of a version."""
    return [f"{pin.name}=={pin.version}" for pin in pins if pin.applies and pin.version and pin.name not in left_out]


def digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:8]
