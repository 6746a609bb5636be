"""The accepted results: <folder>/compile/<stack>/sm_<arch>.json."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from mambatile.runtime.atomic import write_text
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.model import Acceptance
from mambatile_suites.kernel_checks.compilation.resources import Resources
from mambatile_suites.kernel_checks.compilation.targets import Row

FORMAT = 1


@dataclass(frozen=True)
class Stored:
    target: str
    compiler: str
    accepted: Acceptance
    cases: dict[str, dict[str, Resources]]  # by case, then by kernel

    def rows(self, arch: int) -> dict[Row, Resources]:
        return {Row(arch, case, name): used for case, kernels in self.cases.items() for name, used in kernels.items()}


def stored_path(folder: Path, stack: str, arch: int) -> Path:
    return folder / "compile" / stack / f"sm_{arch}.json"


def find_stored(folders: list[Path], stack: str, arch: int) -> Path | None:
    return next((path for folder in folders if (path := stored_path(folder, stack, arch)).exists()), None)


def read_stored(path: Path) -> Stored:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if (found := msgspec.convert(content, dict[str, Any]).get("format")) != FORMAT:
            raise ValueError(f"its format is {found!r}, and this release reads {FORMAT}")
        stored = msgspec.convert(content, Stored)
        if stored.target != path.stem:
            raise ValueError(f"it holds the results for {stored.target}")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CannotJudgeError(
            f"{path} cannot be used: {error}. Restore it, or delete it and store new results with --accept."
        ) from None
    return stored


def write_stored(path: Path, rows: dict[Row, Resources], compiler: str, reason: str) -> None:
    cases: dict[str, dict[str, Resources]] = {}
    for row, used in rows.items():
        cases.setdefault(row.case, {})[row.kernel] = used
    stored = Stored(path.stem, compiler, Acceptance(reason, datetime.now(UTC).date().isoformat()), cases)
    write_text(path, json.dumps({"format": FORMAT, **asdict(stored)}, indent=1) + "\n")
