"""One side of a comparison: a Python and a folder in which to run `mambatile`."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from mambatile_suites.core.progress import Progress
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.findings import PEERS
from mambatile_suites.gate.merge import pool
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import read_run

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


# Mirrored, so that a card which warms up steadily favours neither side.
ORDER = (0, 1, 1, 0)
LABELS = ("base", "new")


def take_turns(
    sides: tuple[Side, Side], options: list[str], out: Path, baseline: Path | None = None
) -> tuple[Run, Run]:
    """Each turn is a `mambatile bench` of its own. All replay the first's configurations, and that `baseline`'s."""
    paths = [out.resolve() / f"turn-{turn}-{LABELS[index]}.json" for turn, index in enumerate(ORDER, 1)]
    runs: tuple[list[Run], list[Run]] = ([], [])
    with Progress("Interleaving runs", len(ORDER)) as progress:
        for index, path in zip(ORDER, paths, strict=True):
            path.unlink(missing_ok=True)  # an earlier comparison's must not stand in for a turn that fails
            lender = baseline if path == paths[0] else paths[0]
            replay = ["--baseline", str(lender.resolve())] if lender else []
            done = sides[index].mambatile("bench", *options, *replay, "--out", path)
            if not path.exists():
                raise CannotJudgeError(f"{sides[index].name} cannot be timed:\n{done.stderr.strip()[-2000:]}")
            runs[index].append(read_run(path))
            progress.advance(sides[index].name)
    return pooled(*runs[0]), pooled(*runs[1])


def grid_options(grid: str | None) -> list[str]:
    """A commit runs in another folder, and both sides must read one file."""
    return [f"--grid={Path(grid).resolve() if Path(grid).is_file() else grid}"] if grid else []


def pooled(first: Run, second: Run) -> Run:
    """What either turn lacks is lacking, and what either got wrong is wrong."""
    later = {(each.impl, each.case): each for each in second.measurements}
    both = [pool(each, later[each.impl, each.case]) for each in first.measurements if (each.impl, each.case) in later]
    skipped = list(dict.fromkeys([*first.header.skipped, *second.header.skipped]))
    return Run(first.date, replace(first.header, skipped=skipped), both)
