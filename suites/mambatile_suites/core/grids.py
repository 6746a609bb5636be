"""The named lists of cases that are benchmarked and tuned."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from mambatile_suites.core import project, registry, selection
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.gridfile import read_grid
from mambatile_suites.core.implementation import OURS
from mambatile_suites.core.status import CannotJudgeError

JOIN = "+"  # between the names of operators' grids


class Workload(NamedTuple):
    grid: str  # the name of its baseline
    subjects: list[str]
    cases: dict[NamedCase, list[str]]  # in order, each with the subjects that compute it
    is_ours: bool  # no subject was named, by an option or by a project

    @property
    def operators(self) -> list[str]:
        return _operators_of(self.cases)


def workload(
    impls: Sequence[str], grid: str | None, names: Sequence[str], operators: Sequence[str], on_gpu: bool
) -> Workload:
    """Return what `--impl`, `--grid`, `--case` and `--operator` select."""
    here, wanted = project.current(), [registry.load(name).name for name in operators]
    named = list(map(here.name_of, impls))
    asked = grid or _default_grid(on_gpu, named, wanted or [registry.DEFAULT] * bool(names and not here.subjects))
    found = select(asked, names, on_gpu)
    cases = [case for case in found if not wanted or selection.is_among(registry.operator_of(case).name, wanted)]
    if not cases or (names and cases != found):
        other = next(case for case in found if case not in cases)
        its = registry.operator_of(other).name
        raise CannotJudgeError(f"{other.name} is a case of {its}, but --operator is {', '.join(wanted)}.")
    among = _operators_of(cases)
    subjects = selection.subjects(named, among if grid or names or wanted or not here.subjects else ())
    owners = {impl: selection.owners(impl, among) for impl in subjects or [OURS]}
    computing = {mode: [impl for impl in owners if selection.is_among(mode, owners[impl])] for mode in among}
    if idle := [impl for impl in owners if all(impl not in each for each in computing.values())]:
        raise CannotJudgeError(
            f"{idle[0]} computes {' and '.join(owners[idle[0]])}, and the cases to time are of {' and '.join(among)}. "
            "Add some of its own to the grid."
        )
    if not impls and (lacking := [mode for mode in among if not computing[mode]]):
        raise CannotJudgeError(f"The grid has cases of {lacking[0]}, and no implementation of it is named.")
    by_case = {case: own for case in cases if (own := computing[registry.operator_of(case).name])}
    return Workload(load(asked, on_gpu)[0], list(owners), by_case, not subjects)


def _operators_of(cases: Iterable[NamedCase]) -> list[str]:
    return list(dict.fromkeys(registry.operator_of(case).name for case in cases))


def load(grid: str, on_gpu: bool = True) -> tuple[str, Sequence[NamedCase]]:
    """Return the name and the cases of a project's grid, of operators' grids, or of a TOML file."""
    here = project.current()
    if file := here.grid_file(grid):
        return read_grid(file, on_gpu)
    grids = {name: cases for operator in registry.everything() for name, cases in operator.grids.items()}
    if all(part in grids for part in grid.split(JOIN)):
        return grid, [registry.parse_case(name) for part in grid.split(JOIN) for name in grids[part]]
    known = ", ".join([*(Path(file).stem for file in here.settings.grids), *grids])
    raise CannotJudgeError(f"There is no grid {grid!r}. Choose one of {known}, or your own FILE.toml.")


def select(grid: str, names: Iterable[str] = (), on_gpu: bool = True) -> list[NamedCase]:
    """The named cases if there are any, else the whole grid; in either case sorted, and each once."""
    _, whole = load(grid, on_gpu)
    cases = {registry.parse_case(name) for name in names} or set(whole)
    return sorted(cases, key=_place)


def _place(case: NamedCase) -> tuple[str, int, int, str, int]:
    heads, dstate = getattr(case, "heads", 0), getattr(case, "dstate", 0)
    return case.PREFIX, heads, dstate, case.family, getattr(case, case.SCALE)


def _default_grid(on_gpu: bool, impls: Sequence[str], operators: Sequence[str]) -> str:
    """Return the project's first grid for its own implementations, or else the usual grid of each operator."""
    here = project.current()
    if file := here.grid_file(None, impls):
        return str(file)
    names = (
        operators or [name for impl in impls or here.subjects for name in selection.usual(impl)] or [registry.DEFAULT]
    )
    return JOIN.join(sorted({registry.load(name).default_grids[not on_gpu] for name in names}))
