"""What a user may attach to a function besides a declaration: an untimed `prepare` step, and candidates to tune."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch

from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.storage import tensors_of

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
CANDIDATES = "mambatile_candidates"


class Prepared:
    """A function whose keyword arguments `prepare` makes from the operator's. Calling this does both."""

    def __init__(self, prepare: Callable[..., Inputs], function: Function) -> None:
        update_wrapper(self, function)
        self.prepare, self.function, self.__signature__ = prepare, function, inspect.signature(prepare)

    def __call__(self, *positional: Any, **given: Any) -> Any:
        return self.function(**self.prepare(*positional, **given))


class Held:
    """A `Prepared` function for timing: it prepares once, and again only when it is told to."""

    def __init__(self, whole: Prepared) -> None:
        self._whole = whole
        self._given: Inputs | None = None
        self._passed: dict[str, str] = {}  # the operator's name for each tensor that `prepare` only hands on
        self._made: Inputs = {}
        self._is_differentiated = False  # gradients flow through `prepare`, which is then a part of each pass

    def __call__(self, **given: Any) -> Any:
        if self._given is None:
            names = {id(tensor): name for name, tensor in tensors_of(given).items()}
            self._given, found = given, self._whole.prepare(**given)
            self._passed = {key: names[id(value)] for key, value in found.items() if id(value) in names}
            self._made = {key: value for key, value in found.items() if key not in self._passed}
            self._is_differentiated = any(tensor.requires_grad for tensor in tensors_of(self._made).values())
        if self._is_differentiated:
            return self._whole(**given)
        return self._whole.function(**self._made, **{key: given[name] for key, name in self._passed.items()})

    def refresh(self) -> None:
        """Bring what was prepared up to date with the inputs' values, in place, since a graph holds its addresses."""
        if self._given is None or self._is_differentiated:
            return
        with torch.no_grad():
            fresh = self._whole.prepare(**self._given)
            for key, tensor in tensors_of(self._made).items():
                if tensor.data_ptr() != fresh[key].data_ptr():
                    tensor.copy_(fresh[key])


def prepared_by(prepare: Callable[..., Inputs]) -> Callable[[Function], Prepared]:
    """Give a function an untimed step: `prepare` takes the operator's arguments, and returns the function's."""
    return partial(Prepared, prepare)


def tunable(**values: Iterable[Any]) -> Callable[[F], F]:
    """Name the keyword arguments that `mambatile tune` is to search, each with its values: numbers, text or None."""
    candidates = [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]

    def attach(function: F) -> F:
        setattr(function, CANDIDATES, candidates)
        return function

    return attach


def with_keywords(function: Function, keywords: Inputs) -> Function:
    if isinstance(function, Prepared):
        return Prepared(function.prepare, partial(function.function, **keywords))
    return partial(function, **keywords)
