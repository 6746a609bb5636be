"""Parsed JSON into the model's dataclasses, checked against their annotations."""

import reprlib
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

LARGEST = 1e30
Decoder = Callable[[Any, str], Any]  # the value, and its place in the file for an error's sake


class MalformedError(Exception):
    """A value is not what its place in the file calls for."""


def require(holds: bool, value: Any, place: str, expected: str) -> None:
    if not holds:
        raise MalformedError(f"{place} is {reprlib.repr(value)}, not {expected}")


def member(value: Any, place: str, key: str) -> Any:
    require(isinstance(value, dict), value, place, "an object")
    if key not in value:
        raise MalformedError(f"{place} has no {key!r}")
    return value[key]


@cache
def decoder(kind: Any) -> Decoder:
    origin, parts = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return _record(kind)
    if origin in (Union, UnionType):
        (present,) = (decoder(part) for part in parts if part is not NoneType)
        return lambda value, place: None if value is None else present(value, place)

    def choice(value: Any, place: str) -> Any:
        require(value in parts, value, place, f"one of {', '.join(parts)}")
        return value

    def sequence(value: Any, place: str) -> Any:
        require(isinstance(value, list), value, place, "a list")
        if parts[0] is float and all(type(each) is float and 0 <= each < LARGEST for each in value):
            return value  # most of a file is samples, and spelling out each one's place would double the reading time
        item = decoder(parts[0])
        return [item(each, f"{place}[{index}]") for index, each in enumerate(value)]

    def fixed(value: Any, place: str) -> Any:
        require(isinstance(value, list) and len(value) == len(parts), value, place, f"a list of {len(parts)}")
        return tuple(decoder(part)(each, place) for part, each in zip(parts, value, strict=True))

    def mapping(value: Any, place: str) -> Any:
        require(isinstance(value, dict), value, place, "an object")
        item = decoder(parts[1])
        return {_text(key, place): item(each, f"{place}[{key!r}]") for key, each in value.items()}

    decoders: dict[Any, Decoder] = {Literal: choice, list: sequence, tuple: fixed, dict: mapping}
    decoders |= {str: _text, float: _number, int: _integer, bool: _flag, Any: lambda value, _: value}
    return decoders[origin or kind]


def _record(kind: Any) -> Decoder:
    hints = get_type_hints(kind)
    members = [
        (each.name, decoder(hints[each.name]), each.default is MISSING and each.default_factory is MISSING)
        for each in fields(kind)
    ]

    def record(value: Any, place: str) -> Any:
        require(isinstance(value, dict), value, place, "an object")
        # Unknown keys are ignored, so that adding a field needs no new format version.
        return kind(
            **{
                name: decode(member(value, place, name), f"{place}.{name}")
                for name, decode, required in members
                if required or name in value
            }
        )

    return record


def _text(value: Any, place: str) -> str:
    require(isinstance(value, str), value, place, "text")
    # JSON can spell half of a surrogate pair, which no report could then write.
    return str(value.encode("utf-8", "replace").decode("utf-8"))


def _number(value: Any, place: str) -> float:
    # Every number in the model is a time, a size, a count or an error, so none is negative. NaN fails both tests.
    require(type(value) in (int, float) and 0 <= value < LARGEST, value, place, "a finite number of zero or more")
    return float(value)


def _integer(value: Any, place: str) -> int:
    whole = type(value) is int or (type(value) is float and value.is_integer())
    require(whole and abs(value) < 2**63, value, place, "a whole number")
    return int(value)


def _flag(value: Any, place: str) -> bool:
    require(isinstance(value, bool), value, place, "true or false")
    return bool(value)
