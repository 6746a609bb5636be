"""What "equal" means: one bound for each element, and one for the whole tensor and each of its heads.

A long result is judged in blocks along axis 1, so that its float64 reference need never be held whole.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

ELEMENT_FACTOR = 2.0  # eps is twice the worst rounding, and a result passes through at most four roundings
TENSOR_FACTOR = 4.0
TYPICAL_ROUNDING = 0.21  # the root mean square of one rounding's relative error, in eps
SUM_EPS = 2.0**-23  # of the float32 running sums of A * d, which every chunked kernel subtracts
TRUNCATION = 3 * 2.0**-12  # what truncating two operands to tf32 takes from a product, on average
# A term that comes through a state may be truncated to tf32 twice, by 2^-10 each time, besides two float16 roundings.
TWICE_TRUNCATED = 2 * 2.0**-10 + 2 * 2.0**-11
FEWEST_ELEMENTS, FEWEST_ROWS = 64, 8  # with fewer that matter, a norm says too little about typical rounding
BLOCK = 2**23  # roughly the elements of a block
KEPT = 2**24  # a reference of up to so many elements is kept; a larger one is computed anew for each result


class Precision(NamedTuple):
    eps: float
    tiny: float  # the error of a rounding that underflows
    truncation: float = 0.0  # by how much the whole result may have shrunk


def precision_of(dtype: torch.dtype, tf32: bool) -> Precision:
    truncation = TRUNCATION if tf32 else 0.0
    if dtype == torch.float32:
        # Tensor cores may truncate to tf32, which doubles its 2^-10. True float32 needs room for long sums.
        return Precision(2.0**-9 if tf32 else 2.0**-17, 1e-30, truncation)
    return Precision(torch.finfo(dtype).eps, 2.0**-24 if dtype == torch.float16 else 1e-30, truncation)


def coarsest(precisions: Iterable[Precision]) -> Precision:
    return Precision(*map(max, zip(*precisions, strict=True)))


@dataclass(frozen=True)
class Expected:
    """One block of a result and the scales of its error, in float64, with heads along axis 2."""

    name: str
    axes: tuple[str, str, str, str]  # one of size 1 may have no name
    exact: Tensor
    magnitude: Tensor  # the same scan over absolute values
    spread: Tensor  # the root of the same scan over squares: what independent roundings of the terms add up to
    underflows: Tensor  # what a rounding error of `tiny` in every intermediate adds up to, in units of it
    decay_sum: Tensor  # G: the head's largest sum of |A * d| over one chunk
    start: int = 0  # of the block along axis 1
    leeway: Tensor | None = None  # by how much the exact value itself is open, as at a kink
    drift: Tensor | float = 0.0  # the share of `magnitude` that a running sum formed in order can add
    unspecified: Tensor | None = None  # where the result may hold anything, as in padding
    earlier: Tensor | None = None  # the part of `magnitude` that earlier tokens bring, in float16

    def with_drift(self, drifted: "Expected") -> "Expected":
        """Return this with room for a running sum in order. `drifted` is the same block from `drifted_log_decays`."""
        return replace(self, drift=(drifted.magnitude / self.magnitude - 1).nan_to_num(0, 0).clamp(min=0))

    def apart_from(self, unspecified: Tensor | None) -> "Expected":
        """Return this without the elements that the mask marks. They then add to no error and to no bound."""
        if unspecified is None:
            return self
        exact, spread = (each.masked_fill(unspecified, 0) for each in (self.exact, self.spread))
        return replace(self, exact=exact, spread=spread, unspecified=unspecified)

    def residual(self, actual: Tensor, target: Tensor) -> Tensor:
        error = actual - target
        if self.leeway is not None:
            error = error - error.clamp(-self.leeway, self.leeway)
        return error if self.unspecified is None else error.masked_fill(self.unspecified, 0)


class Judgement(NamedTuple):
    fault: str | None
    element_share: float = 0.0  # of the bound; past 1 is a fault
    tensor_share: float = 0.0
    error: float = math.nan  # relative L2, of the output or of the worst gradient
    errors: Mapping[str, float] = {}  # of each gradient, by its input

    def during(self, when: str) -> "Judgement":
        return self._replace(fault=self.fault and f"{when}:\n{self.fault}")


def together(judgements: Iterable[Judgement]) -> Judgement:
    """Return one judgement on all of a call's results. The error is the first one's."""
    found = list(judgements)
    return Judgement(
        "\n".join(each.fault for each in found if each.fault) or None,
        max(each.element_share for each in found),
        max(each.tensor_share for each in found),
        found[0].error,
    )


class Compared(NamedTuple):
    """A whole result, with the axes of its `Expected` blocks."""

    actual: Tensor
    precision: Precision
    other: Tensor | None = None  # another implementation's, to stand in the place of the exact values


def judge_blocks(blocks: Iterable[Expected], results: Mapping[str, Compared], widen: float) -> dict[str, Judgement]:
    """Hold each result to every block of its name, under `widen` times the bounds."""
    found: dict[str, list[_Assessment]] = {name: [] for name in results}
    for block in blocks:
        if block.name in results:
            found[block.name].append(_assess(results[block.name], block, widen))
    return {name: _summed_up(name, each, results[name].actual) for name, each in found.items()}


def wrong_form(
    name: str, tensor: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> str | None:
    """Return why this is not a plain tensor of that form. A subclass could put its work off until it is read."""
    if not isinstance(tensor, Tensor):
        return f"{name} is {type(tensor).__name__}, not a tensor."
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return f"{name} is {type(tensor).__name__} with the layout {tensor.layout}, not a plain torch.Tensor."
    actual, wanted = (tuple(tensor.shape), tensor.dtype, tensor.device), (tuple(shape), dtype, device)
    return None if actual == wanted else "{} is {} of {} on {}, not {} of {} on {}.".format(name, *actual, *wanted)


def unlike(name: str, tensor: object, like: Tensor) -> str | None:
    return wrong_form(name, tensor, like.shape, like.dtype, like.device)


class _Mismatch(NamedTuple):
    """The elements that are outside their bound."""

    elements: int
    spans: dict[str, tuple[int, int]]  # their first and last index, by axis
    share: float  # of the worst one
    worst: str

    def joined(self, other: "_Mismatch") -> "_Mismatch":
        spans = {axis: (*ends, *other.spans[axis]) for axis, ends in self.spans.items()}
        worse = max(self, other, key=lambda each: each.share)
        return _Mismatch(
            self.elements + other.elements, {axis: (min(ends), max(ends)) for axis, ends in spans.items()}, *worse[2:]
        )


class _Assessment(NamedTuple):
    element_share: float
    tensor_share: float
    squared_error: float
    squared_size: float
    mismatch: _Mismatch | None = None
    loss: str | None = None  # how the bound on the tensor or on a head is broken


def _summed_up(name: str, blocks: list[_Assessment], actual: Tensor) -> Judgement:
    fault = max(blocks, key=lambda each: each.tensor_share).loss
    if mismatches := [each.mismatch for each in blocks if each.mismatch]:
        wrong = reduce(_Mismatch.joined, mismatches)
        extent = ", ".join(f"{axis} {low}" + f" to {high}" * (high > low) for axis, (low, high) in wrong.spans.items())
        fault = f"{name} is wrong in {wrong.elements} of {actual.numel()} elements, within {extent}.\n{wrong.worst}"
    lost, size = sum(each.squared_error for each in blocks), sum(each.squared_size for each in blocks)
    shares = max(each.element_share for each in blocks), max(each.tensor_share for each in blocks)
    return Judgement(fault, *shares, math.sqrt(lost / size if size else lost))


def _assess(result: Compared, block: Expected, widen: float) -> _Assessment:
    def covered(tensor: Tensor) -> Tensor:
        return tensor.detach().narrow(1, block.start, block.exact.shape[1]).double()

    precision, largest, actual = result.precision, torch.finfo(result.actual.dtype).max, covered(result.actual)
    target = block.exact if result.other is None else covered(result.other)
    floor = precision.tiny * block.underflows
    lost = SUM_EPS * block.decay_sum + block.drift / ELEMENT_FACTOR
    allowed = torch.addcmul(widen * floor, widen * ELEMENT_FACTOR * (precision.eps + lost), block.magnitude)
    if block.earlier is not None and precision.truncation:
        allowed.add_(block.earlier, alpha=widen * max(0, TWICE_TRUNCATED - ELEMENT_FACTOR * precision.eps))
    overflows = (torch.addcmul(allowed, block.exact, actual.sign()) > largest) & (actual.abs() >= largest)
    residual = block.residual(actual, target)
    error = residual.masked_fill(overflows | ~target.isfinite(), 0).nan_to_num_(math.inf, math.inf, -math.inf)
    shares = error.abs().div_(allowed).nan_to_num_(0, math.inf)  # a NaN in the reference must not hide the rest

    # Sums of squares for each head. Those of the whole tensor follow from them.
    by_head = partial(torch.sum, dim=(0, 1, 3), keepdim=True)
    relative = widen * TENSOR_FACTOR * (TYPICAL_ROUNDING * precision.eps + lost)
    floor = widen * floor if block.unspecified is None else torch.where(block.unspecified, 0, widen * floor)
    scales = [_Scale.of(torch.addcmul(floor, relative, each)) for each in (block.exact.abs(), block.spread)]
    heads = torch.cat([by_head(error.square()), by_head(error * block.exact), by_head(block.exact.square())]).flatten(1)
    errors, products, sizes = _with_total(heads)
    shrinkage = (products / sizes).nan_to_num(0).clamp(-precision.truncation, 0)
    losses = (errors - 2 * shrinkage * products + shrinkage.square() * sizes).clamp(min=0)
    is_first = scales[0].squares > scales[1].squares
    bounds, is_tiny = (torch.where(is_first, first, second) for first, second in zip(*scales, strict=True))
    tensor_shares = torch.where(is_tiny | (bounds == 0), 0, losses / bounds).nan_to_num(0, math.inf).sqrt()

    # One wait for the device, which other workers share.
    found = _Assessment(*torch.stack([shares.max(), tensor_shares.max(), residual.norm() ** 2, sizes[0]]).tolist())
    if found.element_share > 1:
        return found._replace(tensor_share=math.inf, mismatch=_locate(actual, target, allowed, shares, block))
    if found.tensor_share > 1:
        index = 0 if tensor_shares[0] > 1 else int(tensor_shares.argmax())
        has, bound = ((each[index] / sizes[index]).sqrt() for each in (errors, bounds))
        where = f" in {block.axes[2]} {index - 1}" * (index > 0)
        if (count := block.exact.shape[1]) < result.actual.shape[1]:
            where += f" at {block.axes[1]} {block.start} to {block.start + count - 1}"
        return found._replace(
            loss=f"{block.name} has a relative L2 error of {has:.2e}{where}; the bound is {bound:.2e}."
        )
    return found


class _Scale(NamedTuple):
    """The norm of an error's scale: first for the whole block, and then for each head."""

    squares: Tensor
    is_tiny: Tensor  # too few elements or rows carry the norm: a few large values among many small ones are still few

    @classmethod
    def of(cls, scale: Tensor) -> "_Scale":
        most = scale.amax((0, 1, 3), keepdim=True).clamp(min=torch.finfo(scale.dtype).tiny)
        squares = scale.div_(most).square_()  # fourth powers of the scale itself could leave float64's range
        rows = squares.sum(3)
        sums = torch.stack([rows.sum((0, 1)), squares.square_().sum((0, 1, 3)), rows.square().sum((0, 1))])
        weights = (most / most.max()).flatten().square()
        whole = (sums * torch.stack([weights, weights.square(), weights.square()])).sum(1, keepdim=True)
        total, by_element, by_row = torch.cat([whole, sums], 1)
        is_tiny = (total.square() < FEWEST_ELEMENTS * by_element) | (total.square() < FEWEST_ROWS * by_row)
        return cls(_with_total(sums[0] * most.flatten().square()), is_tiny)


def _with_total(heads: Tensor) -> Tensor:
    return torch.cat([heads.sum(-1, keepdim=True), heads], -1)


def _locate(actual: Tensor, target: Tensor, allowed: Tensor, shares: Tensor, block: Expected) -> _Mismatch:
    wrong, offsets = shares > 1, (0, block.start, 0, 0)
    worst = torch.unravel_index(shares.argmax(), shares.shape)
    spans, place = {}, []
    for axis, name in enumerate(block.axes):
        if name:
            indices = wrong.movedim(axis, 0).flatten(1).any(1).nonzero() + offsets[axis]
            spans[name] = int(indices[0]), int(indices[-1])
            place.append(f"{name} {int(worst[axis]) + offsets[axis]}")
    text = f"The worst is at {', '.join(place)}: {actual[worst]:.6g}, not {target[worst]:.6g} +/- {allowed[worst]:.2g}."
    return _Mismatch(int(wrong.sum()), spans, float(shares[worst]), text)
