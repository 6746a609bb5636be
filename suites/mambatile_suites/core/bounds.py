"""What "equal" means: one bound for each element, and one for the whole tensor and each of its heads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

ELEMENT_FACTOR = 2.0  # eps is twice the worst rounding, and a result passes through at most four roundings
TENSOR_FACTOR = 4.0
TYPICAL_ROUNDING = 0.21  # the root mean square of one rounding's relative error, in eps
SUM_EPS = 2.0**-23  # of the float32 running sums of A * d, which every chunked kernel subtracts
TRUNCATION = 3 * 2.0**-12  # what truncating two operands to tf32 takes from a product, on average
FEWEST_ELEMENTS, FEWEST_ROWS = 64, 8  # with fewer that matter, a norm says too little about typical rounding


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


@dataclass(frozen=True)
class Expected:
    """One result of the scan and the scales of its error, in float64, with heads along axis 2."""

    name: str
    axes: tuple[str, str, str, str]  # one of size 1 may have no name
    exact: Tensor
    magnitude: Tensor  # the same scan over absolute values
    spread: Tensor  # the root of the same scan over squares: what independent roundings of the terms add up to
    underflows: Tensor  # what a rounding error of `tiny` in every intermediate adds up to, in units of it
    decay_sum: Tensor  # G: the head's largest sum of |A * d| over one chunk
    start: int = 0  # of the part along axis 1 that this covers
    leeway: Tensor | None = None  # by how much the exact value itself is open, as at a kink
    drift: Tensor | float = 0.0  # the share of `magnitude` that a running sum formed in order can add

    def with_drift(self, drifted: "Expected") -> "Expected":
        """Return this with room for a running sum in order. `drifted` is the same part from `drifted_log_decays`."""
        return replace(self, drift=(drifted.magnitude / self.magnitude - 1).nan_to_num(0, 0).clamp(min=0))


class Judgement(NamedTuple):
    fault: str | None
    element_share: float = 0.0
    tensor_share: float = 0.0
    error: float = math.nan  # relative L2, of the output or of the worst gradient
    errors: Mapping[str, float] = {}  # of each gradient, by its input


class Assessment(NamedTuple):
    element_share: float  # of the bound; past 1 is a fault
    tensor_share: float
    fault: str | None


def assess(actual: Tensor, target: Tensor, expected: Expected, precision: Precision, widen: float = 1) -> Assessment:
    """Hold `actual` to `target`, which is `expected.exact` or another implementation's result."""
    largest, actual, target = torch.finfo(actual.dtype).max, actual.double(), target.double()
    floor = precision.tiny * expected.underflows
    lost = SUM_EPS * expected.decay_sum + expected.drift / ELEMENT_FACTOR
    allowed = widen * (ELEMENT_FACTOR * (precision.eps + lost) * expected.magnitude + floor)
    overflows = (expected.exact * actual.sign() + allowed > largest) & (actual.abs() >= largest)
    error = torch.where(overflows | ~target.isfinite(), 0, residual(actual, target, expected))
    error = error.nan_to_num(math.inf, math.inf, -math.inf)

    shares = error.abs() / allowed
    element_share = shares.max().item()
    if element_share > 1:
        return Assessment(element_share, math.inf, _locate(actual, target, allowed, shares, expected))

    relative = TENSOR_FACTOR * (TYPICAL_ROUNDING * precision.eps + lost)
    scales = [widen * (relative * size + floor) for size in (expected.exact.abs(), expected.spread)]
    worst, fault = 0.0, None
    for axes in ((0, 1, 2, 3), (0, 1, 3)):  # the tensor, then each head
        norm = partial(torch.linalg.vector_norm, dim=axes, keepdim=True)
        size = norm(expected.exact)
        shrinkage = ((error * expected.exact).sum(axes, keepdim=True) / size**2).nan_to_num(0)
        loss = norm(error - shrinkage.clamp(-precision.truncation, 0) * expected.exact)
        scale = torch.where(norm(scales[0]) > norm(scales[1]), scales[0], scales[1])
        share, head = torch.where(_is_tiny(scale, axes), 0, loss / norm(scale)).flatten().max(0)
        worst = max(worst, share.item())
        if share > 1 and not fault:
            found, bound = ((norm(each) / size).flatten()[head] for each in (error, scale))
            where = f" in {expected.axes[2]} {head}" * (2 not in axes)
            fault = f"{expected.name} has a relative L2 error of {found:.2e}{where}; the bound is {bound:.2e}."
    return Assessment(element_share, worst, fault)


def residual(actual: Tensor, target: Tensor, expected: Expected) -> Tensor:
    error = actual - target
    return error if expected.leeway is None else error - error.clamp(-expected.leeway, expected.leeway)


def _is_tiny(scale: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Counts what carries the norm: a few large values among many small ones are still few."""

    def effective(squares: Tensor) -> Tensor:
        return squares.sum(axes, keepdim=True) ** 2 / squares.square().sum(axes, keepdim=True)

    squares = (scale / scale.amax(axes, keepdim=True)).square()
    return (effective(squares) < FEWEST_ELEMENTS) | (effective(squares.sum(3, keepdim=True)) < FEWEST_ROWS)


def _locate(actual: Tensor, target: Tensor, allowed: Tensor, shares: Tensor, expected: Expected) -> str:
    offset = torch.tensor([0, expected.start, 0, 0])
    wrong = (shares > 1).nonzero().cpu() + offset
    worst = torch.unravel_index(shares.argmax(), shares.shape)
    indices = zip(expected.axes, worst, offset, strict=True)
    place = ", ".join(f"{axis} {int(i) + int(o)}" for axis, i, o in indices if axis)
    spans = zip(expected.axes, wrong.amin(0).tolist(), wrong.amax(0).tolist(), strict=True)
    extent = ", ".join(f"{axis} {low}" + f" to {high}" * (high > low) for axis, low, high in spans if axis)
    return (
        f"{expected.name} is wrong in {len(wrong)} of {actual.numel()} elements, within {extent}.\n"
        f"The worst is at {place}: {actual[worst]:.6g}, not {target[worst]:.6g} +/- {allowed[worst]:.2g}."
    )


def wrong_form(name: str, tensor: object, like: Tensor) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"{name} is {type(tensor).__name__}, not a tensor."
    actual, wanted = ((tuple(each.shape), each.dtype, each.device) for each in (tensor, like))
    return None if actual == wanted else "{} is {} of {} on {}, not {} of {} on {}.".format(name, *actual, *wanted)


def judge_parts(
    parts: Sequence[Expected],
    results: Sequence[Tensor],
    targets: Sequence[Tensor] | None,
    precisions: Sequence[Precision],
    widen: float,
) -> Judgement:
    """Hold the results to the targets, or else to the reference. The first part is the output."""
    together = zip(results, targets or [part.exact for part in parts], parts, precisions, strict=True)
    found = [assess(*each, widen) for each in together]
    lost, size = (results[0] - parts[0].exact).norm().item(), parts[0].exact.norm().item()
    return Judgement(
        "\n".join(each.fault for each in found if each.fault) or None,
        max(each.element_share for each in found),
        max(each.tensor_share for each in found),
        lost / size if size else lost,
    )
