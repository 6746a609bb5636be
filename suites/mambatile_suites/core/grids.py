"""The named lists of cases that are benchmarked and tuned."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mambatile_suites.core import registry
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.gridfile import read_grid
from mambatile_suites.core.status import CannotJudgeError


def load(grid: str) -> tuple[str, Sequence[NamedCase]]:
    """Return the name and the cases of an operator's grid, or of a TOML file."""
    grids = {name: cases for operator in registry.everything() for name, cases in operator.grids.items()}
    if grid in grids:
        return grid, list(map(registry.parse_case, grids[grid]))
    if grid.lower().endswith(".toml"):
        return read_grid(Path(grid).expanduser())
    known = ", ".join(grids)
    raise CannotJudgeError(f"There is no grid {grid!r}. Choose one of {known}, or your own FILE.toml.")


def select(grid: str, names: Iterable[str] = ()) -> list[NamedCase]:
    """The named cases if there are any, else the whole grid; in either case sorted, and each once."""
    _, whole = load(grid)
    cases = {registry.parse_case(name) for name in names} or set(whole)
    return sorted(cases, key=_place)


def _place(case: NamedCase) -> tuple[str, int, int, str, int]:
    heads, dstate = getattr(case, "heads", 0), getattr(case, "dstate", 0)
    return case.PREFIX, heads, dstate, case.family, getattr(case, case.SCALE)


def default_grid(on_gpu: bool) -> str:
    return "quick" if on_gpu else "smoke"
