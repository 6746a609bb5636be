"""The operators and implementations that names stand for.

Each folder of `mambatile_suites.operators` holds one of our operators. Others come from the entry-point group, from the
project's settings and from `--operator`. Loading one imports torch.
"""

import importlib
import itertools
import pkgutil
from dataclasses import replace
from functools import cache, reduce
from importlib import metadata
from typing import Any

import torch

from mambatile_reference.peers import PEERS
from mambatile_suites.core import interpreters, project
from mambatile_suites.core.case import DEFAULT as DEFAULT
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import (
    OURS,
    TORCH,
    Function,
    Implementation,
    UnavailableError,
    of_function,
)
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.supports import Supports, declared_by, parse_supports

PACKAGE = "mambatile_suites.operators"
ENTRY_POINTS = "mambatile.operators"

_handed_in: dict[str, Operator[Any]] = {}  # by `load`, in this process alone


@cache
def built_in() -> tuple[Operator[Any], ...]:
    """Return each of our operators, followed by its gradients. The default operator comes first."""
    folders = (each.name for each in pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__) if each.ispkg)
    ordered = sorted(folders, key=lambda name: (name != DEFAULT, name))
    return tuple(mode for name in ordered for mode in _import(f"{PACKAGE}.{name}.operator:OPERATOR").modes)


def everything() -> list[Operator[Any]]:
    references = [*_entry_points(), *project.current().settings.operators, *project.offered()]
    outside = [*map(_import_operator, references), *_handed_in.values()]
    found: dict[str, Operator[Any]] = {}
    for mode in (*built_in(), *(mode for operator in outside for mode in operator.modes)):
        if found.setdefault(mode.name, mode) is not mode:
            raise _taken(mode.name)
    return list(found.values())


def names() -> list[str]:
    return [operator.name for operator in everything()]


def load(name: str | Operator[Any]) -> Operator[Any]:
    """Return the operator of this name or `module:OBJECT`. From then on, its cases' names are known too."""
    if isinstance(name, Operator):
        if not any(name is each for each in everything()):
            if {mode.name for mode in name.modes} & {each.name for each in built_in()}:
                raise _taken(name.name)
            _handed_in[name.name] = name
        return name
    if ":" in name:
        return load(_import_operator(name))
    if found := [each for each in built_in() if each.name == name] or [e for e in everything() if e.name == name]:
        return found[0]
    raise CannotJudgeError(f"There is no operator {name!r}. Choose from {', '.join(names())}, or give module:OBJECT.")


def forward_of(name: str) -> Operator[Any]:
    """Return the operator of which this is a mode."""
    mode = load(name)
    return next(each for each in everything() if each.gradients is mode) if mode.is_gradients else mode


def options_for(name: str) -> list[str]:
    """Return the `--operator` that another command needs to know this one, if it needs any."""
    needed = [each for each in project.offered() if _import_operator(each) is forward_of(name)]
    return ["--operator", needed[0]] if needed else []


def operator_of(case: NamedCase) -> Operator[Any]:
    return load(case.PREFIX or DEFAULT)


def parse_case(name: str) -> NamedCase:
    """Return the case of any operator. A name starts with its operator's, unless that is the default one."""
    prefix = name.strip().partition("-")[0]
    default = load(DEFAULT).case
    if prefix.isalpha() and prefix not in itertools.chain(names(), default.OPTIONS, *default.WORDS.values()):
        raise CannotJudgeError(
            f"The case {name!r} starts with no operator's name. Choose from {', '.join(names()[1:])}, or name yours "
            f"with --operator module:OBJECT. A case of the scan looks like {default.EXAMPLE}."
        )
    case: NamedCase = load(prefix if prefix in names() else DEFAULT).case.parse(name)
    return case


def is_users(name: str) -> bool:
    """Return whether `--impl` names a user's function, and not one that an operator brings."""
    return project.current().module_of(name) is not None


def function_of(name: str) -> Function:
    """Return a user's function, by its name in the project or as `module:function`."""
    listed = project.current().implementations.get(name)
    if listed and any(each.name == name for operator in everything() for each in operator.implementations):
        raise CannotJudgeError(f"[tool.mambatile] calls an implementation {name!r}, which is taken. Rename it.")
    reference = listed.function if listed else name
    function = _import_users(reference, f"{name} ({reference})" if listed else f"--impl {name}")
    if not callable(function):
        raise CannotJudgeError(f"--impl {name} is {type(function).__name__}, not a function.")
    return function  # type: ignore[no-any-return]


def declaration_of(name: str, declared: str = "") -> Supports:
    """Return what a user's function takes: by `--supports`, or else by the project, or else by itself."""
    listed = project.current().implementations.get(name)
    text = declared or (listed.supports if listed else "")
    return parse_supports(text) if text else declared_by(function_of(name))


def resolve(name: str, device: torch.device, operator: str = DEFAULT, declared: str = "") -> Implementation:
    """Return what `--impl` names. `declared`, as `--supports` takes it, replaces its own declaration."""
    described = load(operator)
    if is_users(name):
        found = of_function(name, function_of(name), declaration_of(name, declared))
    else:
        found = _brought_by(described, name)
        if declared:
            supports = parse_supports(declared)
            found = replace(found, supports=supports, tf32=found.tf32 and supports.tf32)
    found.supports.check(described.case)
    if reason := found.unavailable(device):
        raise UnavailableError(reason)
    return replace(found, on_cpu=device.type == "cpu")


def resolve_for_timing(name: str, device: torch.device, operator: str = DEFAULT, declared: str = "") -> Implementation:
    """As `resolve`. An interpreter's speed says nothing, so on a CPU `mambatile` is the PyTorch backend."""
    if device.type == "cpu" and name == OURS:
        return replace(resolve(TORCH, device, operator, declared), name=OURS)
    implementation = resolve(name, device, operator, declared)
    if implementation.interpreted:
        raise UnavailableError(f"{name} can only be timed on a GPU.")
    return implementation


def unknown_implementation(name: str) -> CannotJudgeError:
    known = [*project.current().implementations, *(e.name for each in everything() for e in each.implementations)]
    return CannotJudgeError(f"--impl is {name!r}. Give {', '.join(dict.fromkeys(known))}, or your module:function.")


def _taken(name: str) -> CannotJudgeError:
    return CannotJudgeError(f"Two operators are called {name!r}. Give yours another name.")


def _brought_by(operator: Operator[Any], name: str) -> Implementation:
    if name in PEERS and (absence := PEERS[name].absence()):
        raise UnavailableError(absence)
    if found := next((each for each in operator.implementations if each.name == name), None):
        return found
    if any(each.name == name for other in everything() for each in other.implementations):
        raise UnavailableError(f"{name} has no {operator.function.__name__}.")
    raise unknown_implementation(name)


@cache
def _entry_points() -> list[str]:
    return [f"{each.module}:{each.attr}" for each in metadata.entry_points(group=ENTRY_POINTS)]


@cache
def _import_operator(reference: str) -> Operator[Any]:
    found = _import_users(reference, f"The operator {reference}")
    if not isinstance(found, Operator):
        raise CannotJudgeError(f"{reference} is {type(found).__name__}, not an operator. `define_operator` makes one.")
    return found


def _import_users(reference: str, what: str) -> Any:
    if not all(reference.partition(":")):
        raise CannotJudgeError(f"{what} cannot be loaded. Write the module and a name in it, as module:name.")
    project.current().make_importable()
    interpreters.choose()
    try:
        return _import(reference)
    except (Exception, SystemExit) as error:
        raise CannotJudgeError(f"{what} cannot be loaded: {type(error).__name__}: {error}") from None


def _import(reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    return reduce(getattr, attribute.split("."), importlib.import_module(module))
