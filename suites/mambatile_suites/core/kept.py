"""Lists of cases that once failed, and so always replay: one name a line, and comments after `#`."""

from collections.abc import Iterable
from pathlib import Path

from mambatile_suites.core import project
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.registry import parse_case
from mambatile_suites.core.status import CannotJudgeError

REGRESSIONS = Path(__file__).with_name("regressions.txt")


def read_kept(path: Path) -> list[NamedCase]:
    """A list that does not exist yet is empty."""
    cases = []
    for number, line in enumerate(_text(path).splitlines(), 1):
        try:
            cases += [parse_case(name) for name in line.partition("#")[0].split()]
        except CannotJudgeError as error:
            raise CannotJudgeError(f"{path}, line {number}: {error}") from None
    return cases


def users(option: Path | None) -> list[NamedCase]:
    """Return the cases in the list that `--keep` or else the project names."""
    path = _users_list(option)
    return read_kept(path) if path else []


def add_to_users(option: Path | None, names: Iterable[str]) -> None:
    if (path := _users_list(option)) and (new := keep(path, names)):
        print(f"Added to {path}: {', '.join(new)}")


def _users_list(option: Path | None) -> Path | None:
    here = project.current()
    return option or (here.path(here.settings.keep) if here.settings.keep else None)


def keep(path: Path, names: Iterable[str]) -> list[str]:
    """Append the cases that the list lacks, and return those."""
    listed, text = {case.name for case in read_kept(path)}, _text(path)
    if new := [name for name in dict.fromkeys(names) if name not in listed]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            print("\n" * (text[-1:] not in "\n") + "\n".join(new), file=file)
    return new


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
