"""A user's own grid, from a small TOML file."""

import difflib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mambatile_suites.core import project, registry, selection
from mambatile_suites.core.case import DEFAULT, DTYPES, NamedCase
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.tomlfile import read_table

PREFIX = "user-"  # no built-in grid starts so, and so a file named quick.toml cannot take quick's baseline
MOST_CASES = 2000
DEVICES = ("cpu", "gpu")
GENERAL = ("operator", "device", "gradients", "cases")  # the keys of any operator's shape
EXAMPLE = 'cases = ["b1-l4096-h24-n128-bf16"], or a [[shapes]] table with length, heads and dstate'


def read_grid(path: Path, on_gpu: bool = True) -> tuple[str, list[NamedCase]]:
    """The name that the grid's baseline is stored under, and its cases on this kind of device."""
    try:
        table = read_table(path)
        if sizes := [key for key in table if any(key in _letters(each) for each in registry.everything())]:
            raise CannotJudgeError(f"{sizes[0]} stands outside a shape. Put the line [[shapes]] above it.")
        table = _keys(table, ["name", "cases", "shapes"], {"shape": "shapes"})
        cases = _named(table.get("cases", []))
        for number, shape in enumerate(_each(table.get("shapes", [])), 1):
            try:
                cases += _expand(shape, MOST_CASES - len(cases), DEVICES[on_gpu])
            except CannotJudgeError as error:
                raise CannotJudgeError(f"In shape {number}: {error}") from None
        if not cases:
            raise CannotJudgeError(f"It has no case for a {DEVICES[on_gpu].upper()}. Write {EXAMPLE}.")
        return _folder_safe(table.get("name", path.stem)), cases
    except CannotJudgeError as error:
        raise CannotJudgeError(f"The grid {path} cannot be used. {error}") from None


def as_shapes(cases: Sequence[NamedCase], device: str) -> Iterator[str]:
    """Yield a `[[shapes]]` table for each family among these cases."""
    for family in dict.fromkeys(case.family for case in cases):
        first, *_ = members = [case for case in cases if case.family == family]
        table: dict[str, Any] = {"operator": registry.operator_of(first).name, "device": device}
        table |= {key: getattr(first, key) for key in (*first.SIZES.values(), *first.WORDS)}
        table[first.SCALE] = [getattr(case, first.SCALE) for case in members]
        table["options"] = [option for option in first.OPTIONS if option in first.options]
        yield "[[shapes]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


def _letters(operator: Operator[Any]) -> dict[str, str]:
    return {size: letter for letter, size in operator.case.SIZES.items()} | {"seed": "s"}


def _words(operator: Operator[Any]) -> dict[str, dict[str, str]]:
    """Return each key's spellings, with the word of a case's name that they stand for."""
    kind = operator.case
    words = {key: {each: each for each in values} for key, values in (kind.WORDS | {"options": kind.OPTIONS}).items()}
    words["dtype"] |= {DTYPES[short]: short for short in kind.WORDS["dtype"]}
    return words


def _operator_of(shape: dict[str, Any]) -> Operator[Any]:
    """Return the operator that a shape names, or else the one that has most of its keys."""
    if "operator" in shape:
        project.offer([str(shape["operator"])])
        return registry.load(str(shape["operator"]))

    def closeness(operator: Operator[Any]) -> tuple[int, bool]:
        keys = {operator.case.ALIASES.get(key, key) for key in shape}
        return len(keys & _letters(operator).keys()), keys >= {*operator.case.required()} - _defaults(operator).keys()

    operators = [registry.load(name) for name in selection.forwards(registry.names())]
    best = [each for each in operators if closeness(each) == max(map(closeness, operators))]
    if len(best) > 1 and closeness(best[0])[1] and best[0].name != DEFAULT:
        raise CannotJudgeError(f'Its keys fit {best[0].name} and {best[1].name}. Add operator = "{best[0].name}".')
    return best[0]


def _defaults(operator: Operator[Any]) -> dict[str, Any]:
    """Return those that a shape has besides a case's."""
    has_batch = "batch" in operator.case.required()
    return {"gradients": False, **({"batch": 1} if has_batch else {}), "dtype": operator.case.WORDS["dtype"][0]}


def _keys(table: dict[str, Any], known: list[str], aliases: dict[str, str]) -> dict[str, Any]:
    found = {}
    for written, value in table.items():
        key = aliases.get(written, written)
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


def _expand(shape: Any, room: int, device: str) -> list[NamedCase]:
    if not isinstance(shape, dict):
        raise CannotJudgeError(f"{_shown(shape)} is no table. Write {EXAMPLE}.")
    operator = _operator_of(shape)
    known = [*_letters(operator), *_words(operator), *GENERAL]
    table = _defaults(operator) | _keys(shape, known, operator.case.ALIASES)  # a name starts with the first
    table.pop("operator", None)
    named = _named(table.pop("cases", []))  # TOML gives a line at the end of the file to the last table
    if (wanted := table.pop("device", device)) not in DEVICES:
        raise CannotJudgeError(f'device has {_shown(wanted)}. Give "gpu" or "cpu", or leave it out for both.')
    if lacking := [key for key in operator.case.required() if key not in table]:
        raise CannotJudgeError(f"It lacks {' and '.join(lacking)}. Give a number or a list of numbers.")
    options = [_word(operator, "options", option) for option in _each(table.pop("options", []))]
    if empty := [key for key, values in table.items() if values == []]:
        raise CannotJudgeError(f"{empty[0]} is an empty list, which leaves no case. Give it a value.")
    axes = [[_word(operator, key, value) for value in _each(values)] for key, values in table.items()]
    if (count := math.prod(map(len, axes))) > room:
        raise CannotJudgeError(f"Its lists make {count} cases, and a grid may have {MOST_CASES} in all. Shorten them.")
    cases = [registry.parse_case("-".join(filter(None, [*words, *options]))) for words in itertools.product(*axes)]
    return named + (cases if wanted == device else [])


def _word(operator: Operator[Any], key: str, value: Any) -> str:
    """The value as a part of a case's name."""
    if key == "gradients":
        if not isinstance(value, bool):
            raise CannotJudgeError(f"gradients has {_shown(value)}. Give true or false, without quotes.")
        if value and not operator.modes[-1].is_gradients:
            raise CannotJudgeError(f"gradients is true, but {operator.name} has none.")
        return str(operator.modes[-value].case.PREFIX)
    if words := _words(operator).get(key):
        if isinstance(value, str) and value in words:
            return words[value]
        raise CannotJudgeError(f"{key} has {_shown(value)}. Choose from {', '.join(words)}.")
    least = 0 if key == "seed" else 1
    if type(value) is not int or not least <= value < 10**12:
        raise CannotJudgeError(f"{key} has {_shown(value)}. Give whole numbers from {least} up, without quotes.")
    return f"{_letters(operator)[key]}{value}"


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
