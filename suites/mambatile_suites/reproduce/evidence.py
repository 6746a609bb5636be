"""The runs that a reproduction rests on: one file for each, named after its grid, in one folder."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.baselines import search_path
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.wording import one_line

PEERS = MAMBA_SSM, TILEGYM = "mamba_ssm", "tilegym"
AUTO, THREE_KERNEL, FUSED = "mambatile", "mambatile-three-kernel", "mambatile-fused"
NAMES = {MAMBA_SSM: "mamba_ssm", TILEGYM: "TileGym", THREE_KERNEL: THREE_KERNEL, AUTO: f"{AUTO} (auto)"}

PUBLISHED, REPEAT, ABLATION, CHUNKS, MODELS, OPTIONS = "published", "repeat", "ablation", "chunks", "models", "options"
PARTS = (PUBLISHED, REPEAT, MODELS, OPTIONS, ABLATION, CHUNKS)
Evidence = dict[str, Run]  # by part; PUBLISHED is always there


def path_of(folder: Path, part: str) -> Path:
    return folder / f"{part}.json"


def read_evidence(folder: Path, parts: Iterable[str] = PARTS) -> Evidence:
    """Those of the parts that the folder has."""
    paths = {part: path_of(folder, part) for part in parts}
    if not paths[PUBLISHED].is_file():
        raise CannotJudgeError(f"{folder} has no {PUBLISHED}.json. On a GPU, `mambatile reproduce` writes one.")
    runs = {part: read_run(path) for part, path in paths.items() if path.exists()}
    for part, run in runs.items():
        found, wanted = _setting(run, run.header.grid), _setting(runs[PUBLISHED], part)
        if found != wanted:
            raise CannotJudgeError(one_line(f"{paths[part]} is of {found}, not of {wanted}. Move it away."))
    return runs


def stored_folder(baselines: Path | None) -> Path:
    """Return the folder of the stored reproduction whose stack is nearest the disclosed one. The user's come first."""
    roots = search_path(baselines)
    for root in roots:
        headers = {path.parent: read_run(path).header for path in sorted(root.glob(f"*/*/{PUBLISHED}.json"))}
        # A run of the published grid that `run` made lacks the three kernels.
        folders = [folder for folder, header in headers.items() if THREE_KERNEL in dict(header.planned)]
        if folders:
            return min(folders, key=lambda at: sum(each.matches is False for each in headers[at].stack.components))
    raise CannotJudgeError(f"There is no stored reproduction in {' or '.join(map(str, roots))}.")


def all_gated(run: Run) -> Run:
    """A reproduction needs every implementation, so here a peer that is wrong or missing counts too."""
    return replace(run, header=replace(run.header, gated=list(dict.fromkeys(impl for impl, _ in run.header.planned))))


def _setting(run: Run, grid: str) -> str:
    return f"the grid {grid} on {run.header.device.name} with the stack {run.header.stack.name}"
