"""The operators and implementations that names stand for.

Each folder of `mambatile_suites.operators` holds one operator. Loading one imports torch.
"""

import importlib
import pkgutil
import sys
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

import torch

from mambatile_reference.peers import PEERS, triton_interpreter
from mambatile_suites.core.case import DEFAULT as DEFAULT
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import (
    BACKENDS,
    OURS,
    TORCH,
    Function,
    Implementation,
    UnavailableError,
    as_it_is,
)
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.supports import declared_by

PACKAGE = "mambatile_suites.operators"


def everything() -> list[Operator[Any]]:
    """Return each operator, followed by its gradients. The default operator comes first."""
    found = (importlib.import_module(f"{PACKAGE}.{folder}.operator").OPERATOR for folder in _folders())
    return [mode for operator in found for mode in operator.modes]


def names() -> list[str]:
    return [operator.name for operator in everything()]


def load(name: str) -> Operator[Any]:
    if found := next((operator for operator in everything() if operator.name == name), None):
        return found
    raise CannotJudgeError(f"There is no operator {name!r}. Choose from {', '.join(names())}.")


def operator_of(case: NamedCase) -> Operator[Any]:
    return load(case.PREFIX or DEFAULT)


def parse_case(name: str) -> NamedCase:
    """Return the case of any operator. A name starts with its operator's, unless that is the default one."""
    prefix = name.strip().partition("-")[0]
    case: NamedCase = load(prefix if prefix in names() else DEFAULT).case.parse(name)
    return case


def resolve(name: str, device: torch.device, operator: str = DEFAULT) -> Implementation:
    """Return what `--impl` names: one of an operator's implementations, or a user's `module:function`."""
    described = load(operator)
    if name in PEERS and (absence := PEERS[name].absence()):
        raise UnavailableError(absence)
    found = next((each for each in described.implementations if each.name == name), None)
    if found is None and ":" not in name and described.function != load(DEFAULT).function:
        raise UnavailableError(f"{name} has no {described.function}.")
    if found is None:
        function = _import_function(name)
        declared = declared_by(function)
        found = Implementation(
            name, "user's function", partial(as_it_is, function), tf32=declared.tf32, supports=declared
        )
    if reason := found.unavailable(device):
        raise UnavailableError(reason)
    return replace(found, on_cpu=device.type == "cpu")


def resolve_for_timing(name: str, device: torch.device, operator: str = DEFAULT) -> Implementation:
    """As `resolve`. An interpreter's speed says nothing, so on a CPU `mambatile` is the PyTorch backend."""
    if device.type == "cpu" and name == OURS:
        return replace(resolve(TORCH, device, operator), name=OURS)
    implementation = resolve(name, device, operator)
    if implementation.interpreted:
        raise UnavailableError(f"{name} can only be timed on a GPU.")
    return implementation


@cache
def _folders() -> list[str]:
    found = (each.name for each in pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__) if each.ispkg)
    return sorted(found, key=lambda name: (name != DEFAULT, name))


def _import_function(name: str) -> Function:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise CannotJudgeError(f"--impl is {name!r}. Give {', '.join([*BACKENDS, *PEERS])}, or your module:function.")
    if str(Path.cwd()) not in sys.path:  # a console script, unlike `python -m`, does not look here
        sys.path.append(str(Path.cwd()))
    triton_interpreter.choose()
    try:
        function: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise CannotJudgeError(f"--impl {name} cannot be loaded: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise CannotJudgeError(f"--impl {name} is {type(function).__name__}, not a function.")
    return function  # type: ignore[no-any-return]
