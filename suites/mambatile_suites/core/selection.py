"""Which implementations a command is about, and which operator each belongs to."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from mambatile_suites.core import project, registry
from mambatile_suites.core.implementation import Function
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.status import CannotJudgeError

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def subjects(impls: Iterable[str], among: Sequence[str] = ()) -> list[str]:
    """Return the named implementations, or else the project's for these operators. None at all stands for ours."""
    here = project.current()
    if named := list(dict.fromkeys(map(here.name_of, impls))):
        return named
    wanted = forwards(among)
    found = [name for name in here.subjects if not among or owners(name, among)[0] in wanted]
    if here.subjects and not found:
        raise CannotJudgeError(
            f"[tool.mambatile] has no implementation of {' or '.join(wanted)}. Name one with --impl."
        )
    if not found and (outside := [name for name in wanted if name not in (e.name for e in registry.built_in())]):
        raise CannotJudgeError(f"mambatile has no kernel for {outside[0]}. Name yours with --impl module:function.")
    return found


def peers(operator: Operator[Any]) -> list[str]:
    """Return what is timed beside the subjects of a command that has no `--impl`."""
    here, forward = project.current(), registry.forward_of(operator.name).name
    listed = [name for name in here.settings.peers if forward in owners(name)]
    is_ours = any(operator is each for each in registry.built_in())
    return list(dict.fromkeys([*listed, *(() if is_ours and here.subjects else operator.peers)]))


def is_among(mode: str, operators: Sequence[str]) -> bool:
    """Return whether an operator is one of these, or the gradients of one."""
    return mode in operators or registry.forward_of(mode).name in operators


def forwards(modes: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(registry.forward_of(name).name for name in modes))


def owners(impl: str, among: Sequence[str] = ()) -> list[str]:
    """Return the operators that an implementation computes. A user's function has one, if need be of those `among`."""
    if not registry.is_users(impl):
        having = [each.name for each in registry.everything() if impl in (e.name for e in each.implementations)]
        if not having:
            raise registry.unknown_implementation(impl)
        return forwards(having)
    listed = project.current().implementations.get(impl)
    if listed and listed.operator:
        return forwards([listed.operator])
    asked = [] if listed else forwards(among)
    if len(asked) == 1:
        return asked
    try:
        return [fitting(registry.function_of(impl), asked)]
    except LookupError:
        raise CannotJudgeError(
            f"{impl} is one function, and its signature does not tell which of {' and '.join(asked)} it computes. "
            "Give one --operator, or give each implementation its operator in [tool.mambatile]."
        ) from None


def usual(impl: str) -> list[str]:
    """Return the operators that a command is about if it names none: the scan, or else all that a peer computes."""
    found = owners(impl)
    return found[:1] if registry.DEFAULT in found else found


def fitting(function: Function, among: Sequence[str]) -> str:
    """Return the one operator that a function's signature fits best, or whose name it has. Among all, else the scan."""
    fit = [each for each in map(registry.load, among or forwards(registry.names())) if _fits(function, each)]
    namesakes = [each for each in fit if getattr(function, "__name__", "") in (each.name, each.function.__name__)]
    plain = [each for each in fit if all(each.extends != other.name for other in fit)]
    misfits = {each.name: _misfit(function, each) for each in namesakes or plain}
    if len(found := [name for name, misfit in misfits.items() if misfit == min(misfits.values())]) == 1:
        return found[0]
    if among:
        raise LookupError
    return registry.DEFAULT


def _fits(function: Function, operator: Operator[Any]) -> bool:
    """Return whether each of the two signatures has the arguments that the other one requires."""
    try:
        theirs, ours = (inspect.signature(each).parameters.values() for each in (function, operator.function))
    except ValueError:  # compiled code
        return True

    def takes(given: Iterable[inspect.Parameter], other: Iterable[inspect.Parameter]) -> bool:
        required = {each.name for each in other if each.default is each.empty and each.kind not in VARIADIC}
        return any(each.kind is each.VAR_KEYWORD for each in given) or required <= {each.name for each in given}

    return takes(theirs, ours) and takes(ours, theirs)


def _misfit(function: Function, operator: Operator[Any]) -> tuple[int, int]:
    """Return how many of a function's arguments the operator lacks, and less those that the operator requires."""
    try:
        theirs, ours = (inspect.signature(each).parameters for each in (function, operator.function))
    except ValueError:
        return 0, 0
    named = {name for name, each in theirs.items() if each.kind not in VARIADIC}
    return len(named - ours.keys()), -sum(ours[name].default is ours[name].empty for name in named & ours.keys())
