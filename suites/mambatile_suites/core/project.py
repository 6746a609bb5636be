"""A user's project: `[tool.mambatile]` in the nearest pyproject.toml that has it. Nothing here imports torch."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.tomlfile import read_table

FILE = "pyproject.toml"
LENT = ".mambatile-lent.toml"  # the working tree's file, in a clone of a commit that may be older than its settings
OPERATORS = "MAMBATILE_OPERATORS"  # a variable, so that worker processes know what `--operator` named
NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]*$"
Reference = Annotated[str, msgspec.Meta(pattern=r"^[\w.]+:[\w.]+$")]  # module:attribute


class Listed(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """One of a project's implementations."""

    function: Reference
    operator: str | None = None  # by default the one that its signature fits
    supports: str = ""  # as `--supports` takes it


class Settings(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """The table. Its paths start at its file's folder."""

    implementations: dict[Annotated[str, msgspec.Meta(pattern=NAME)], Reference | Listed] = {}
    peers: list[str] = []  # timed beside the others, and not gated
    operators: list[Reference] = []
    grids: list[str] = []  # the first is the default
    baselines: str = "baselines"
    keep: str | None = None
    source: list[str] = []  # the folders that hold its packages
    build: str | None = None  # a shell command that builds a checkout in place


@dataclass(frozen=True)
class Project:
    """Outside any project, the working folder is one with no settings."""

    root: Path
    settings: Settings = field(default_factory=Settings)

    @property
    def implementations(self) -> dict[str, Listed]:
        listed = self.settings.implementations.items()
        return {name: Listed(each) if isinstance(each, str) else each for name, each in listed}

    @property
    def subjects(self) -> list[str]:
        return [name for name in self.settings.implementations if name not in self.settings.peers]

    def path(self, setting: str) -> Path:
        """Return a path of the settings as seen from the working folder, so that no message has this machine's."""
        return Path(os.path.relpath(self.root / setting))

    def name_of(self, impl: str) -> str:
        """Return the stable name of a `module:function`, if it has one. Baselines are stored under that."""
        return next((name for name, each in self.implementations.items() if each.function == impl), impl)

    def module_of(self, impl: str) -> str | None:
        """Return the top-level module that holds a user's implementation."""
        reference = self.implementations[impl].function if impl in self.implementations else impl
        return reference.partition(":")[0].partition(".")[0] if ":" in reference else None

    def grid_file(self, grid: str | None, impls: Iterable[str] = ()) -> Path | None:
        """Return the file that `--grid` names. Without the option, the project's own implementations get its first."""
        own = {Path(file).stem: self.path(file) for file in self.settings.grids}
        if grid is None:
            return next(iter(own.values()), None) if all(impl in self.implementations for impl in impls) else None
        return own.get(grid) or (Path(grid).expanduser() if grid.lower().endswith(".toml") else None)

    def make_importable(self) -> None:
        """Source folders come before an installed copy, which may be stale. A console script looks in no other."""
        sources = [str(self.root / folder) for folder in self.settings.source]
        sys.path[:0] = [folder for folder in sources if folder not in sys.path[: len(sources)]]
        sys.path += {str(folder): None for folder in (Path.cwd(), self.root) if str(folder) not in sys.path}


def current() -> Project:
    return _remembered(Path.cwd())


def find(start: Path) -> Project:
    """Return the project that a folder lies in. The search ends at the top of its repository."""
    for folder in (start, *start.parents):
        for path in (folder / FILE, folder / LENT):
            if path.is_file() and (settings := read_settings(path)):
                return Project(folder, settings)
        if (folder / ".git").exists():
            break
    return Project(start)


_remembered = cache(find)


def read_settings(path: Path) -> Settings | None:
    try:
        table = read_table(path).get("tool", {}).get("mambatile")
        settings = None if table is None else msgspec.convert(table, Settings)
    except CannotJudgeError as error:
        raise CannotJudgeError(f"{path} cannot be read. {error}") from None
    except msgspec.ValidationError as error:
        raise CannotJudgeError(
            f"[tool.mambatile] in {path} cannot be used: {error}. "
            f"Its keys are {', '.join(Settings.__struct_fields__)}, "
            'and an implementation looks like: name = "module:function".'
        ) from None
    return settings


def offer(operators: Iterable[str]) -> None:
    """Make the `module:OBJECT`s among these known to this process, and to those that it starts from now on."""
    if new := [each for each in operators if ":" in each and each not in offered()]:
        os.environ[OPERATORS] = " ".join([*offered(), *new])


def offered() -> list[str]:
    return os.environ.get(OPERATORS, "").split()
