"""Where baselines live, <folder>/<gpu>/<stack>/<grid>.json, and which of them gates a run."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mambatile_suites.core import project
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.changes import stack_changes
from mambatile_suites.gate.model import Header, Run
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import restrict

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the baselines inside the package; in a checkout they lie at its root.
_CARRIED = _PACKAGE / "stored_baselines"
SHIPPED = _CARRIED if _CARRIED.is_dir() else _PACKAGE.parents[1] / "baselines"


class Baseline(NamedTuple):
    path: Path
    run: Run

    def options(self) -> list[str]:
        """Return the options that choose this baseline again. A shipped one's path is of this machine alone."""
        if SHIPPED in self.path.parents:
            return ["--grid", self.path.stem, "--baseline-stack", self.path.parent.name]
        return ["--baseline", self.path.as_posix()]


@dataclass(frozen=True)
class Lookup:
    """The options `--baselines`, `--baseline` and `--baseline-stack`."""

    folder: Path | None = None
    file: Path | None = None
    stack: str | None = None

    def find(self, header: Header, *, whole: bool) -> Baseline | None:
        """Return the baseline of a planned run. Unless the run is of a `whole` grid, only its part of it.

        A stored baseline that has none of a part's cases is no baseline. One that the user named stays, so that this
        is an error.
        """
        found = Baseline(self.file, read_run(self.file)) if self.file else self._stored(header)
        if found is None or whole:
            return found
        part = restrict(found.run, header.planned)
        return Baseline(found.path, part) if part.measurements or self.file else None

    def _stored(self, header: Header) -> Baseline | None:
        """The run's own stack's, or else that of the nearest stack: an upgrade is gated like any other change."""
        folders, device = search_path(self.folder), header.device.name
        paths = (baseline_path(folder, device, self.stack or header.stack.name, header.grid) for folder in folders)
        own = [Baseline(path, read_run(path)) for path in paths if path.is_file()]
        stacks = [stack for folder in folders for stack in sorted((folder / gpu_folder(device)).glob("*"))]
        others = [path for stack in stacks if (path := stack / f"{header.grid}.json").is_file()]
        if self.stack and not own:
            names = ", ".join(dict.fromkeys(path.parent.name for path in others))
            raise CannotJudgeError(
                f"--baseline-stack is {self.stack!r}, which has no baseline for {device} and the grid {header.grid}. "
                + (f"These have one: {names}." if names else "No stack has one, so leave the option out.")
            )
        gating = [each for each in own if _gates(each.run, header)]
        if not gating and not self.stack:
            candidates = (Baseline(path, read_run(path)) for path in others)
            gating = [each for each in candidates if _gates(each.run, header)]
            gating.sort(key=lambda each: each.run.date, reverse=True)
            gating.sort(key=lambda each: (SHIPPED in each.path.parents, _distance(each.run, header)))
        return next(iter(gating or own), None)


def _gates(base: Run, header: Header) -> bool:
    gated = {(impl, case) for impl, case in header.planned if impl in header.gated}
    return any((each.impl, each.case) in gated for each in base.measurements)


def _distance(base: Run, header: Header) -> int:
    return len(stack_changes(header.stack, base.header.stack))


def own() -> Path:
    """Return the project's folder of baselines."""
    here = project.current()
    return here.path(here.settings.baselines)


def search_path(explicit: Path | None) -> list[Path]:
    """Return the folders to look in, first to last. One that the user names must exist."""
    if explicit is None:
        return [own()] if own().resolve() == SHIPPED else [own(), SHIPPED]
    if not explicit.is_dir():
        raise CannotJudgeError(f"--baselines is {explicit}, which is not a folder. Mend the name, or make the folder.")
    return [explicit]


def gpu_folder(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "unnamed"


def baseline_path(folder: Path, device_name: str, stack_name: str, grid: str) -> Path:
    # These names come from run files too, so they must not be able to lead out of the folder.
    for what, name in (("stack", stack_name), ("grid", grid)):
        if not name.strip(". ") or re.search(r"[/\\:\x00-\x1f]", name):
            raise CannotJudgeError(f"The {what} {name!r} cannot name a baseline. Use a name without / \\ or :.")
    return folder / gpu_folder(device_name) / stack_name / f"{grid}.json"
