"""Where baselines live: <folder>/<gpu>/<stack>/<grid>.json."""

import re
from pathlib import Path

from mambatile_suites.gate.findings import Pair
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import restrict
from mambatile_suites.status import CannotJudgeError

LOCAL = Path("baselines")


def search_path(explicit: Path | None) -> list[Path]:
    """The folders to look in, first to last. They need not exist."""
    if explicit is not None:
        return [explicit]
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "stored_baselines"
    shipped = in_wheel if in_wheel.is_dir() else package.parents[1] / "baselines"
    return [LOCAL] if LOCAL.resolve() == shipped else [LOCAL, shipped]


def gpu_folder(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "unnamed"


def baseline_path(folder: Path, device_name: str, stack_name: str, grid: str) -> Path:
    # These names come from run files too, so they must not be able to lead out of the folder.
    for what, name in (("stack", stack_name), ("grid", grid)):
        if not name.strip(". ") or re.search(r"[/\\:\x00-\x1f]", name):
            raise CannotJudgeError(f"The {what} {name!r} cannot name a baseline. Use a name without / \\ or :.")
    return folder / gpu_folder(device_name) / stack_name / f"{grid}.json"


def find_baseline(explicit: Path | None, device_name: str, stack_name: str, grid: str) -> Path | None:
    candidates = (baseline_path(folder, device_name, stack_name, grid) for folder in search_path(explicit))
    return next((path for path in candidates if path.is_file()), None)


def read_baseline(path: Path | None, only: list[Pair] | None, *, named: bool) -> Run | None:
    """The baseline, or its part for a run of `only` some cases.

    A stored one that has none of those is no baseline. One that the user named stays, so that this is an error.
    """
    base = read_run(path) if path else None
    if base is None or only is None:
        return base
    part = restrict(base, only)
    return part if part.measurements or named else None
