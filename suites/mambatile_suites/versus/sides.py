"""One side of a comparison: a Python and a folder in which to run `mambatile`."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.findings import PEERS

HERE = "."
OURS = "mambatile"
# Where a checkout may keep its packages: ours, and the two usual layouts of a user's project.
SOURCE_ROOTS = ("kernels", "reference", "suites", "src", ".")
LOCATE = """
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(spec.origin or next(iter(spec.submodule_search_locations)))
"""


@dataclass(frozen=True)
class Side:
    name: str
    python: Path
    folder: Path
    checkout: Path | None = None  # of a commit

    def run(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        roots = [self.folder, *(self.checkout / root for root in SOURCE_ROOTS)] if self.checkout else []
        path = os.pathsep.join(filter(None, [*map(str, roots), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"}
        command = [self.python, *arguments]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, encoding="utf-8")

    def mambatile(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        return self.run("-m", "mambatile_suites", *arguments)


def modules_of(impls: list[str]) -> list[str]:
    """The top-level modules that hold the code under test."""
    tested = [impl for impl in impls or [OURS] if impl not in PEERS]
    return sorted({impl.partition(":")[0].partition(".")[0] if ":" in impl else OURS for impl in tested})


def open_side(name: str, scratch: Path, modules: list[str]) -> Side:
    """`name` is the working tree, a virtual environment or a git revision. `modules` hold the code under test."""
    if name == HERE:
        return Side(name, Path(sys.executable), Path.cwd())
    for python in (Path(name, "bin", "python"), Path(name, "Scripts", "python.exe")):
        if python.is_file():
            return Side(name, python.absolute(), Path.cwd())

    commit = _git(name, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    _git(name, "clone", "--quiet", "--shared", "--no-checkout", _git(name, "rev-parse", "--show-toplevel"), scratch)
    _git(name, "-C", scratch, "checkout", "--quiet", "--detach", commit)
    folder = scratch / _git(name, "rev-parse", "--show-prefix")
    side = Side(name, Path(sys.executable), folder if folder.is_dir() else scratch, scratch)
    # An installed copy that wins the import would be timed on both sides, and always pass.
    origins = [side.run("-c", LOCATE, module).stdout.strip() for module in modules]
    for module, origin in zip(modules, origins, strict=True):
        if not origin or not Path(origin).resolve().is_relative_to(scratch.resolve()):
            raise CannotJudgeError(
                f"At {name}, {module} is imported from {origin or 'nowhere'}, not from that commit. "
                "Keep it in the working folder, or at the top of the repository or of its src/."
            )
    return side


def _git(name: str, *arguments: str | Path) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, encoding="utf-8")
    if done.returncode:
        said = " ".join(done.stderr.split())
        raise CannotJudgeError(f"{name!r} is neither a virtual environment nor a commit that git can check out: {said}")
    return done.stdout.strip()
