"""Lock files: where the shipped ones are, and how any is read."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from mambatile_suites.core.status import CannotJudgeError

DEFAULT = "disclosed"
Flavour = Literal["gpu", "cpu"]

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the locks inside the package; in a checkout they lie beside it.
FOLDER = _PACKAGE / "stored_locks" if (_PACKAGE / "stored_locks").is_dir() else _PACKAGE.parent / "stacks"


@dataclass(frozen=True)
class Pin:
    name: str  # normalised: "mamba-ssm"
    version: str | None  # None: a URL
    line: str  # as pip reads it, with its marker and hashes
    applies: bool  # whether the marker holds on this machine


def parse_pin(line: str, origin: str) -> Pin:
    """One `name==version` or `name @ URL`. `origin` says in an error where the line came from."""
    advice = f"{origin}: {line!r} is not an exact version. Write NAME==VERSION or NAME @ URL."
    try:
        requirement = Requirement(re.sub(r"\s--hash[= ]\S+", "", line))
    except InvalidRequirement:
        raise CannotJudgeError(advice) from None
    exact = [each.version for each in requirement.specifier if each.operator in ("==", "===")]
    if not requirement.url and (len(exact) != 1 or "*" in exact[0]):
        raise CannotJudgeError(advice)
    applies = requirement.marker is None or requirement.marker.evaluate()
    return Pin(canonicalize_name(requirement.name), exact[0] if exact else None, line, applies)


def read_lock(path: Path) -> list[Pin]:
    """The pins of a flat requirements file, such as `pip freeze` or `uv pip compile` writes."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CannotJudgeError(f"Cannot read the lock {path} as UTF-8 text: {error}") from None
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines())
    pins = [parse_pin(line, str(path)) for line in lines if line]
    if not pins:
        raise CannotJudgeError(f"The lock {path} pins no package. Write one NAME==VERSION a line.")
    return pins


def lock_path(name: str, flavour: Flavour) -> Path:
    return FOLDER / f"{name}-{flavour}.txt"


def lock_names() -> list[str]:
    """The shipped stacks, the default first."""
    names = (path.name.removesuffix("-gpu.txt") for path in FOLDER.glob("*-gpu.txt"))
    return sorted(names, key=lambda name: (name != DEFAULT, name))
