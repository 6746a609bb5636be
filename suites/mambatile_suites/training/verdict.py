"""Whether two trainings from one seed track each other."""

import math
from collections.abc import Sequence
from statistics import fmean

from mambatile_suites.core.status import Status
from mambatile_suites.training.loop import History

WINDOW = 10  # steps
LOSS_GAP = 0.01  # of mamba_ssm's loss, in any window
GRADIENT_GAP = 0.1  # relative L2, for any parameter


def judge(ours: History, theirs: History, loss_without_scan: float) -> tuple[Status, list[str]]:
    """Adam hides a gradient that is off by a factor, so the first step's gradients are compared too."""
    if not all(map(math.isfinite, theirs.losses)):
        return Status.CANNOT_JUDGE, ["Could not judge: mamba_ssm's loss is not finite."]
    loss_gap, step = max((_worst_if_nan(gap), step) for step, gap in enumerate(_gaps(ours.losses, theirs.losses)))
    gradient_gap, name = max(
        (_worst_if_nan(float((ours.first_gradients[name] - other).norm() / other.norm().clamp(min=1e-30))), name)
        for name, other in theirs.first_gradients.items()
    )
    last = [fmean(each.losses[-WINDOW:]) for each in (ours, theirs)]
    lines = [
        f"The losses differ by at most {loss_gap:.3%}, from step {step + 1} on (limit {LOSS_GAP:.0%}).",
        f"The first gradients differ by at most {gradient_gap:.3%}, in {name} (limit {GRADIENT_GAP:.0%}).",
        f"The losses end at {last[0]:.4f} and {last[1]:.4f}. Without a scan, none gets below {loss_without_scan:.4f}.",
    ]
    if loss_gap > LOSS_GAP or gradient_gap > GRADIENT_GAP:
        return Status.FAILED, [*lines, "Failed: the trainings do not track each other."]
    if max(last) >= loss_without_scan:
        return Status.CANNOT_JUDGE, [
            *lines,
            "Could not judge: the model has not learnt to use its scan. Raise --steps.",
        ]
    return Status.PASSED, [*lines, "Passed: the trainings track each other."]


def _gaps(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """The mean relative gap of each run of WINDOW steps."""
    gaps = [abs(one - other) / other for one, other in zip(ours, theirs, strict=True)]
    return [fmean(gaps[start : start + WINDOW]) for start in range(max(1, len(gaps) - WINDOW + 1))]


def _worst_if_nan(gap: float) -> float:
    return math.inf if math.isnan(gap) else gap
