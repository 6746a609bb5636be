"""A user's own grid, from a small TOML file."""

import difflib
import itertools
import json
import math
import re
import tomllib
from pathlib import Path
from typing import Any

from mambatile_suites.core import registry
from mambatile_suites.core.case import DEFAULT, DTYPES, NamedCase
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.status import CannotJudgeError

PREFIX = "user-"  # no built-in grid starts so, and so a file named quick.toml cannot take quick's baseline
MOST_CASES, MOST_BYTES = 2000, 2**20
DEFAULTS = {"gradients": False, "batch": 1, "dtype": "bf16"}  # besides those of a Case. A name starts with the first.
EXAMPLE = 'cases = ["b1-l4096-h24-n128-bf16"], or a [[shapes]] table with length, heads and dstate'


def _operator() -> Operator[Any]:
    """Return the operator that `[[shapes]]` describe."""
    return registry.load(DEFAULT)


def _letters() -> dict[str, str]:
    return {size: letter for letter, size in _operator().case.SIZES.items()} | {"seed": "s"}


def _words() -> dict[str, dict[str, str]]:
    """Return each key's spellings, with the word of a case's name that they stand for."""
    kind = _operator().case
    words = {key: {each: each for each in values} for key, values in (kind.WORDS | {"options": kind.OPTIONS}).items()}
    return words | {"dtype": {spelling: short for short, long in DTYPES.items() for spelling in (short, long)}}


def read_grid(path: Path) -> tuple[str, list[NamedCase]]:
    """The name that the grid's baseline is stored under, and its cases."""
    try:
        table = _keys(_read(path), ["name", "cases", "shapes"])
        cases = _named(table.get("cases", []))
        for number, shape in enumerate(_each(table.get("shapes", [])), 1):
            try:
                cases += _expand(shape, MOST_CASES - len(cases))
            except CannotJudgeError as error:
                raise CannotJudgeError(f"In shape {number}: {error}") from None
        if not cases:
            raise CannotJudgeError(f"It has no case. Write {EXAMPLE}.")
        return _folder_safe(table.get("name", path.stem)), cases
    except CannotJudgeError as error:
        raise CannotJudgeError(f"The grid {path} cannot be used. {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise CannotJudgeError(f"It is larger than the {MOST_BYTES // 2**20} MiB that a grid may be.")
        # Windows PowerShell's `>` writes UTF-16.
        return tomllib.loads(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise CannotJudgeError(f"{error.strerror}.") from None
    except UnicodeError:
        raise CannotJudgeError("It is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise CannotJudgeError(f'It is not TOML: {error}. Text needs quotes, as in dtype = "bf16".') from None


def _keys(table: dict[str, Any], known: list[str]) -> dict[str, Any]:
    found = {}
    for written, value in table.items():
        key = (_operator().case.ALIASES | {"shape": "shapes"}).get(written, written)
        if key in _letters() and key not in known:
            raise CannotJudgeError(f"{written} stands outside a shape. Put the line [[shapes]] above it.")
        if key not in known:
            guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(key.lower(), known, 1))
            raise CannotJudgeError(f"The key {written!r} is unknown.{guess} The keys here are {', '.join(known)}.")
        if key in found:
            raise CannotJudgeError(f"{key} is given twice, under two spellings. Keep one.")
        found[key] = value
    return found


def _each(value: Any) -> list[Any]:
    """One value may stand wherever a list may."""
    return value if isinstance(value, list) else [value]


def _named(names: Any) -> list[NamedCase]:
    if not all(isinstance(name, str) for name in _each(names)):
        raise CannotJudgeError(f"cases holds something that is no name. Write {EXAMPLE}.")
    return [registry.parse_case(name) for name in _each(names)]


def _expand(shape: Any, room: int) -> list[NamedCase]:
    if not isinstance(shape, dict):
        raise CannotJudgeError(f"{_shown(shape)} is no table. Write {EXAMPLE}.")
    table = DEFAULTS | _keys(shape, [*_letters(), *_words(), "gradients", "cases"])
    named = _named(table.pop("cases", []))  # TOML gives a line at the end of the file to the last table
    if lacking := [key for key in _operator().case.required() if key not in table]:
        raise CannotJudgeError(f"It lacks {' and '.join(lacking)}. Give a number or a list of numbers.")
    options = [_word("options", option) for option in _each(table.pop("options", []))]
    if empty := [key for key, values in table.items() if values == []]:
        raise CannotJudgeError(f"{empty[0]} is an empty list, which leaves no case. Give it a value.")
    axes = [[_word(key, value) for value in _each(values)] for key, values in table.items()]
    if (count := math.prod(map(len, axes))) > room:
        raise CannotJudgeError(f"Its lists make {count} cases, and a grid may have {MOST_CASES} in all. Shorten them.")
    return named + [
        registry.parse_case("-".join(filter(None, [*words, *options]))) for words in itertools.product(*axes)
    ]


def _word(key: str, value: Any) -> str:
    """The value as a part of a case's name."""
    if key == "gradients":
        if not isinstance(value, bool):
            raise CannotJudgeError(f"gradients has {_shown(value)}. Give true or false, without quotes.")
        return str(_operator().modes[-1].name) * value
    if key in _words():
        if isinstance(value, str) and value in _words()[key]:
            return _words()[key][value]
        raise CannotJudgeError(f"{key} has {_shown(value)}. Choose from {', '.join(_words()[key])}.")
    least = 0 if key == "seed" else 1
    if type(value) is not int or not least <= value < 10**12:
        raise CannotJudgeError(f"{key} has {_shown(value)}. Give whole numbers from {least} up, without quotes.")
    return f"{_letters()[key]}{value}"


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]  # spelled as in TOML, for the most part


def _folder_safe(name: Any) -> str:
    # Dropping other alphabets' letters would give different grids one baseline.
    words = re.findall("[a-z0-9]+", name.lower()) if isinstance(name, str) and name.isascii() else []
    if not 0 < len("-".join(words)) <= 60:
        raise CannotJudgeError(
            f'Its name, {name!r}, cannot name a baseline. Put name = "my-shapes" on its first line, '
            "with up to 60 ASCII letters, digits and hyphens."
        )
    return PREFIX + "-".join(words)
