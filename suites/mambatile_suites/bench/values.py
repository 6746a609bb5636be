"""The inputs of a benchmark. No two samples see the same values, so a remembered result gains nothing."""

import random
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core import storage
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import Operator

SLABS = 16  # one part in so many of each activation changes its sign before a sample


class Values:
    """The tensors that the implementations are given, and a copy that none of them has touched, for the reference."""

    def __init__(self, operator: Operator[Any], case: NamedCase, device: torch.device) -> None:
        self._operator, self._case, self._device = operator, case, device
        self._untouched = operator.make_inputs(case, device)
        self.given = storage.duplicate(self._untouched)
        self._activations = operator.activations or _first_with_both_signs(self._untouched, operator.writes)
        self._chance = random.Random(case.seed)
        self._owed: list[tuple[str, float]] = []  # the slabs that are negated in `given` and not yet in the copy

    def untouched(self) -> Inputs:
        """Return the copy, which holds what `given` should. It is valid until the values next change."""
        for name, position in self._owed:
            _slab(self._untouched[name], position).neg_()
        self._owed.clear()
        return self._untouched

    def redraw(self) -> None:
        """Give every floating-point tensor new values, so that nothing computed before a capture still holds."""
        other = self._operator.make_inputs(self._case.with_other_values(), self._device)
        floating = {name: each for name, each in storage.tensors_of(other).items() if each.is_floating_point()}
        storage.overwrite(self.untouched(), floating)
        self.restore()

    def restore(self) -> None:
        """Undo whatever calls have written into their arguments."""
        storage.overwrite(self.given, self.untouched())

    def vary(self) -> None:
        """Negate a random slab of each activation. That is cheap enough to leave the GPU's clock alone."""
        for name in self._activations:
            if name in self.given:
                position = self._chance.random()
                _slab(self.given[name], position).neg_()
                self._owed.append((name, position))


def _first_with_both_signs(inputs: Inputs, writes: tuple[str, ...]) -> tuple[str, ...]:
    tensors = storage.tensors_of(inputs).items()
    floating = ((name, each) for name, each in tensors if each.is_floating_point() and each.ndim and name not in writes)
    return next(((name,) for name, each in floating if (each < 0).any() and (each > 0).any()), ())


def _slab(tensor: Tensor, position: float) -> Tensor:
    whole = storage.distinct(tensor) if 0 in tensor.stride() else tensor
    size = max(whole.shape)
    count = max(1, size // SLABS)
    return whole.narrow(whole.shape.index(size), int(position * (size - count + 1)), count)
