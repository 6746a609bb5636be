"""Timing two sides in turns, and pooling each side's turns into one run."""

from dataclasses import replace
from pathlib import Path

from mambatile_suites.core.progress import Progress
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.merge import pool
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.versus.sides import Side

# Mirrored, so that a card which warms up steadily favours neither side.
ORDER = (0, 1, 1, 0)
LABELS = ("base", "new")


def take_turns(
    sides: tuple[Side, Side], options: list[str], out: Path, baseline: Path | None = None
) -> tuple[Run, Run]:
    """Each turn is a `mambatile bench` of its own. All replay the first's configurations, and that `baseline`'s."""
    paths = [out.resolve() / f"turn-{turn}-{LABELS[index]}.json" for turn, index in enumerate(ORDER, 1)]
    runs: tuple[list[Run], list[Run]] = ([], [])
    with Progress("Taking turns", len(ORDER)) as progress:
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
