"""One side of a comparison: a Python and a folder in which to run `mambatile`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mambatile_suites.core import project
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.findings import PEERS
from mambatile_suites.gate.merge import pool
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import read_run

HERE = "."
OURS = "mambatile"
# Where a checkout may keep its packages without saying so: ours, and the usual layouts of a user's project.
SOURCE_ROOTS = ("kernels", "reference", "suites", "src", "python", ".")
LOCATE = """
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(spec.origin or next(iter(spec.submodule_search_locations)))
"""


@dataclass(frozen=True)
class Code:
    """The code under test, and what a checkout needs before it can be imported. The project fills in what is empty."""

    impls: Sequence[str] = ()
    source: Sequence[Path] = ()  # from the working folder
    build: str | None = None

    def options(self) -> list[str]:
        return [*(f"--source={folder}" for folder in self.source), *[f"--build={self.build}"] * bool(self.build)]

    def modules(self, within: project.Project) -> list[str]:
        """Return the top-level modules that hold it."""
        tested = [impl for impl in self.impls or within.subjects or [OURS] if impl not in PEERS]
        return sorted({within.module_of(impl) or OURS for impl in tested})


@dataclass(frozen=True)
class Side:
    name: str
    python: Path
    folder: Path
    roots: Sequence[Path] = ()  # where it imports from first

    @property
    def variables(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [*map(str, self.roots), os.environ.get("PYTHONPATH")]))
        programs = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        return {**os.environ, "PYTHONPATH": path, "PATH": programs, "PYTHONIOENCODING": "utf-8"}

    def run(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        command = [self.python, *arguments]
        return subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, encoding="utf-8")

    def mambatile(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        return self.run("-m", "mambatile_suites", *arguments)

    def bench(self, options: Sequence[str], out: Path, lender: Path | None = None) -> Run:
        """Time this side, in the configurations of the run file `lender` if there is one."""
        out.unlink(missing_ok=True)  # an earlier run's must not stand in for one that fails
        replay = ["--baseline", str(lender.resolve())] if lender else []
        done = self.mambatile("bench", *options, *replay, "--out", out)
        if not out.exists():
            raise CannotJudgeError(f"{self.name} cannot be timed:\n{done.stderr.strip()[-2000:]}")
        return read_run(out)


def open_side(name: str, scratch: Path, code: Code) -> Side:
    """`name` is the working tree, a virtual environment or a git revision, which is cloned into `scratch`."""
    python = Path(sys.executable) if name == HERE else environment_of(name)
    if python:
        side = _built(Side(name, python, Path.cwd()), code)
        # A package that nothing installs is imported from where a commit's would be.
        unfound = [each for each in code.modules(project.current()) if not side.run("-c", LOCATE, each).stdout]
        return replace(side, roots=[*side.roots, *(side.folder / root for root in SOURCE_ROOTS if unfound)])

    commit = commit_of(name)
    top = clone_into(scratch, name)
    git(name, "-C", scratch, "checkout", "--quiet", "--detach", commit)
    folder = scratch / git(name, "rev-parse", "--show-prefix")
    folder = folder if folder.is_dir() else scratch
    here = project.current()
    if (settings := here.root / project.FILE).is_file() and here.root.is_relative_to(top):
        (lent := scratch / here.root.relative_to(top)).mkdir(parents=True, exist_ok=True)
        shutil.copy(settings, lent / project.LENT)
    roots = [folder, *(base / root for base in (project.find(folder).root, scratch) for root in SOURCE_ROOTS)]
    side = _built(Side(name, Path(sys.executable), folder, roots), code)
    # An installed copy that wins the import would be timed on both sides, and always pass.
    for module in code.modules(project.find(folder)):
        origin = side.run("-c", LOCATE, module).stdout.strip()
        if not origin or not Path(origin).resolve().is_relative_to(scratch.resolve()):
            raise CannotJudgeError(
                f"At {name}, {module} is imported from {origin or 'nowhere'}, not from that commit. "
                "Name the folder that holds it with --source, and what builds it with --build."
            )
    return side


def commit_of(revision: str) -> str:
    return git(revision, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def clone_into(scratch: Path, revision: str) -> Path:
    """Clone the working folder's repository with nothing checked out, and return the top of the original."""
    top = Path(git(revision, "rev-parse", "--show-toplevel"))
    git(revision, "clone", "--quiet", "--shared", "--no-checkout", top, scratch)
    return top


def environment_of(name: str) -> Path | None:
    """Return the Python of the virtual environment in this folder, if there is one."""
    places = (Path(name, "bin", "python"), Path(name, "Scripts", "python.exe"))
    return next((python.absolute() for python in places if python.is_file()), None)


def _built(side: Side, code: Code) -> Side:
    within = project.find(side.folder)
    given = [side.folder / os.path.relpath(folder) for folder in code.source]
    side = replace(side, roots=[*(given or [within.root / each for each in within.settings.source]), *side.roots])
    if command := code.build or within.settings.build:
        place = side.folder if code.build else within.root
        done = subprocess.run(
            command, shell=True, cwd=place, env=side.variables, capture_output=True, encoding="utf-8", errors="replace"
        )
        if done.returncode:
            raise CannotJudgeError(f"At {side.name}, the build failed:\n{(done.stdout + done.stderr).strip()[-2000:]}")
    return side


def git(name: str, *arguments: str | Path) -> str:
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
            runs[index].append(sides[index].bench(options, path, baseline if path == paths[0] else paths[0]))
            progress.advance(sides[index].name)
    return pooled(*runs[0]), pooled(*runs[1])


def bench_options(
    impls: Sequence[str], grid: str | None, cases: Sequence[str], operators: Sequence[str], declared: str
) -> list[str]:
    """Return the options of each turn. A commit runs in another folder, and all sides must read one grid file."""
    here = project.current()
    names = list(map(here.name_of, impls))
    file = here.grid_file(grid, names)
    given: dict[str, Sequence[object]] = {"impl": names, "grid": [file.resolve() if file else grid], "case": cases}
    given |= {"operator": operators, "supports": [declared]}
    return [f"--{key}={value}" for key, values in given.items() for value in values if value]


def pooled(first: Run, second: Run) -> Run:
    """What either turn lacks is lacking, and what either got wrong is wrong."""
    later = {(each.impl, each.case): each for each in second.measurements}
    both = [pool(each, later[each.impl, each.case]) for each in first.measurements if (each.impl, each.case) in later]
    skipped = list(dict.fromkeys([*first.header.skipped, *second.header.skipped]))
    return Run(first.date, replace(first.header, skipped=skipped), both)
