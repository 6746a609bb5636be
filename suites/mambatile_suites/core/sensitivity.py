"""Bounds for an operator that has no derived ones: a multiple of what one rounding of each input does to its results.

The float64 reference is run again on inputs that are each moved at random by up to half an eps of their dtype. How far
its results move says, for any formula, how much cancels in it and how much it amplifies. A result may also have twice
the error that the reference itself makes in the inputs' own dtypes, as in flash-attention's tests.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core import storage
from mambatile_suites.core.bounds import (
    FEWEST_ELEMENTS,
    TYPICAL_ROUNDING,
    Judgement,
    precision_of,
    together,
    wrong_form,
)
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.status import CannotJudgeError

FACTOR, EAGER_FACTOR = 4.0, 2.0
WORST_EAGER = 4.0  # in eps. A formula that loses more in the inputs' dtypes, as over a long sum, excuses nothing.
# The reference runs again until so many elements carry each result's movement. A few can all be small by chance.
ENOUGH_ELEMENTS, MOST_RUNS = 48, 12
WIDEST = 0.25  # a relative bound past this would pass almost anything
VANISHING = 1e-12  # of the largest input: a result below this is zero, and has no scale of its own
Results = Mapping[str, Any]  # by the name that a message gives them


@dataclass
class _Result:
    exact: Tensor  # NaN where the operator leaves it unspecified
    largest: float = 0.0  # movement of any element
    squares: float = 0.0  # of the movements, over all runs
    fourths: float = 0.0
    eager_largest: float = 0.0  # error of the reference in the inputs' own dtypes
    eager_norm: float = 0.0

    def add(self, moved: Tensor) -> None:
        if moved.numel():
            squares = (moved - self.exact).nan_to_num_(0, 0, 0).square_()
            most, second, fourth = torch.stack([squares.max(), squares.sum(), squares.square_().sum()]).tolist()
            self.largest = max(self.largest, math.sqrt(most))
            self.squares, self.fourths = self.squares + second, self.fourths + fourth

    def allow_for(self, eager: Tensor, eps: float) -> None:
        error = (eager - self.exact).nan_to_num_(0, 0, 0).abs_()
        if error.numel() and error.norm() <= WORST_EAGER * eps * self.exact.nan_to_num(0, 0, 0).norm():
            self.eager_largest, self.eager_norm = float(error.max()), float(error.norm())

    def is_known(self) -> bool:
        return self.squares**2 >= ENOUGH_ELEMENTS * self.fourths


class SensitivityExpectation:
    """`reference` and `named` give the results of the float64 reference and of an implementation, by name.

    A reference `in_stages` takes one more input, `rounded`, to apply wherever kernels hand a value on in the inputs'
    dtype. That moves the value and its gradient too, and takes the place of the reference's own error in that dtype.
    """

    def __init__(
        self,
        reference: Callable[[Inputs], Results],
        named: Callable[[Any], Results],
        slack: float,
        inputs: Inputs,
        in_stages: bool = False,
    ) -> None:
        self._named, self._slack = named, slack
        tensors = storage.tensors_of(inputs).values()
        floating = [each for each in tensors if each.is_floating_point() and each.numel()]
        self._dtype = max((each.dtype for each in floating), key=_coarseness, default=torch.float32)
        self._input_scale = max((float(each.nan_to_num(0, 0, 0).abs().max()) for each in floating), default=1.0)
        self._results = {name: _Result(each) for name, each in reference(self._widened(inputs)).items()}
        rounded = {name: each for name, each in self._results.items() if each.exact.is_floating_point() and slack}
        self._runs = 0
        while rounded and self._runs < MOST_RUNS and not (self._runs and all(map(_Result.is_known, rounded.values()))):
            self._runs += 1
            staged = {"rounded": partial(_moved, _eps(self._dtype), self._runs)} if in_stages else {}
            moved = reference(self._widened(inputs, seed=self._runs) | staged)
            for name, each in rounded.items():
                if moved[name].shape == each.exact.shape:
                    each.add(moved[name])
        with suppress(CannotJudgeError):  # a formula need not run in any dtype but float64
            for name, eager in reference(storage.duplicate(inputs)).items() if rounded and not in_stages else ():
                if name in rounded and eager.shape == rounded[name].exact.shape:
                    rounded[name].allow_for(eager, torch.finfo(self._dtype).eps)

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        """Raises NotImplementedError for a case on which no result would have failed."""
        actual = self._named(result)
        if surplus := [name for name, each in actual.items() if name not in self._results and not _is_zero(each)]:
            return Judgement(f"{surplus[0]} is not among the reference's results: {', '.join(self._results).lower()}.")
        found = [self._judge(name, actual.get(name), each, tf32, widen) for name, each in self._results.items()]
        judgement = together(each for each, _ in found)._replace(error=max(each.error for each, _ in found))
        doubts = [doubt for _, doubt in found if doubt]
        if all(each.exact.numel() and each.exact.isnan().all() for each in self._results.values()):
            doubts.append("The reference returns nothing but NaN.")
        if doubts and not judgement.fault:
            raise NotImplementedError(doubts[0])
        return judgement

    def _judge(self, name: str, actual: Any, result: _Result, tf32: bool, widen: float) -> tuple[Judgement, str | None]:
        """Return a judgement, and why it says nothing if it is a pass."""
        exact = result.exact
        if actual is None and _is_zero(exact):  # as autograd has it for an input that nothing depends on
            return Judgement(None, error=0.0), None
        if fault := self._misformed(name, actual, exact):
            return Judgement(fault, error=math.inf), None
        if not exact.numel():
            return Judgement(None, error=0.0), None
        if not exact.is_floating_point():
            wrong = actual != exact
            return Judgement(_mismatch(name, actual, exact, wrong.double() * 2, None), error=float(wrong.any())), None

        # A result that is the exact one, rounded, has no error: it may have overflowed, or be a copy.
        is_right = exact.isnan() | (actual == exact.to(actual.dtype))
        finite = exact.nan_to_num(0, 0, 0)
        error = (actual - exact).masked_fill_(is_right, 0).abs_().nan_to_num_(math.inf, math.inf)
        precision, size = precision_of(self._dtype, tf32), float(finite.norm())
        scale, factor = precision.eps / _eps(self._dtype), FACTOR * self._slack * widen
        is_zero = float(finite.abs().max()) <= VANISHING * self._input_scale
        floor = precision.eps * self._input_scale if is_zero else precision.tiny
        largest = max(scale * result.largest, EAGER_FACTOR / FACTOR * result.eager_largest)
        allowed = finite.abs_().mul_(precision.eps / 2).add_(largest + floor).mul_(factor)
        shares = (error / allowed).nan_to_num_(0, math.inf)
        relative = float((actual - exact).nan_to_num_(0, 0, 0).norm()) / (1 if is_zero else size)
        if fault := _mismatch(name, actual, exact, shares, allowed):
            return Judgement(fault, float(shares.max()), math.inf, relative), None
        judgement = Judgement(None, float(shares.max()), 0.0, relative)
        specified = int(exact.isfinite().sum())
        if is_zero or not factor or specified < FEWEST_ELEMENTS:
            return judgement, None
        movement = max(scale * math.sqrt(result.squares / self._runs), EAGER_FACTOR / FACTOR * result.eager_norm)
        bound = factor * ((movement + floor * math.sqrt(specified)) / size + TYPICAL_ROUNDING * precision.eps)
        judgement = judgement._replace(tensor_share=float(error.norm()) / size / bound)
        if judgement.tensor_share > 1:
            fault = f"{name} has a relative L2 error of {relative:.2e}; the bound is {bound:.2e}."
        doubt = f"{name} moves too far when the inputs are rounded, so its bound is over {WIDEST:.0%}."
        return judgement._replace(fault=fault), doubt if bound > WIDEST else None

    def _misformed(self, name: str, actual: Any, exact: Tensor) -> str | None:
        """The reference has no say on dtypes, so any of the right kind will do, unless it is coarser than an input."""
        dtype = self._dtype if exact.is_floating_point() else exact.dtype
        is_alike = isinstance(actual, Tensor) and actual.is_floating_point() == exact.is_floating_point()
        if is_alike and (not exact.is_floating_point() or _coarseness(actual.dtype) <= _coarseness(self._dtype)):
            dtype = actual.dtype
        return wrong_form(name, actual, exact.shape, dtype, exact.device)

    def _widened(self, inputs: Inputs, seed: int | None = None) -> Inputs:
        """Return new tensors, in float64. With a seed each element is moved by up to one rounding."""

        def widened() -> Iterator[tuple[str, Tensor]]:
            for index, (name, tensor) in enumerate(storage.tensors_of(inputs).items()):
                dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
                wide = tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
                if seed and tensor.is_floating_point():
                    eps = _eps(tensor.dtype) if tensor.dtype == self._dtype else precision_of(tensor.dtype, False).eps
                    generator = torch.Generator(wide.device).manual_seed(1000 * seed + index)
                    wide.mul_(torch.empty_like(wide).uniform_(1 - eps / 2, 1 + eps / 2, generator=generator))
                yield name, wide

        return inputs | dict(widened())


def _moved(eps: float, seed: int, stage: int, value: Tensor) -> Tensor:
    """Return a value that is moved by up to one rounding, and whose gradient will be moved by another."""
    generator = torch.Generator(value.device).manual_seed(1000 * seed + 999 - stage)
    forth, back = (torch.empty_like(value).uniform_(1 - eps / 2, 1 + eps / 2, generator=generator) for _ in range(2))
    return value * back + value.detach() * forth.sub_(back)


def checked_results(operator: str, results: Results) -> Results:
    """Return the reference's results, if something can be held to them."""
    if strange := [name for name, each in results.items() if not isinstance(each, Tensor)]:
        kind = type(results[strange[0]]).__name__
        raise CannotJudgeError(
            f"The reference of {operator} returns {kind}. It must return tensors, or a tuple of them."
        )
    if not results:
        raise CannotJudgeError(f"The reference of {operator} returns nothing. Name the arguments that it `writes`.")
    return results


def _is_zero(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.any()


def _eps(dtype: torch.dtype) -> float:
    """Return the eps by which the coarsest inputs are moved. The movement is scaled down where there is no tf32."""
    return precision_of(dtype, True).eps


def _coarseness(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _mismatch(name: str, actual: Tensor, exact: Tensor, shares: Tensor, allowed: Tensor | None) -> str | None:
    if not (count := int((shares > 1).sum())):
        return None
    worst = torch.unravel_index(shares.argmax(), shares.shape)
    margin = "" if allowed is None else f" +/- {allowed[worst]:.2g}"
    return (
        f"{name} is wrong in {count} of {exact.numel()} elements.\n"
        f"The worst is at {list(map(int, worst))}: {actual[worst].item():.7g}, not {exact[worst].item():.7g}{margin}."
    )
