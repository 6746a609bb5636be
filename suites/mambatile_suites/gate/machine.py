"""Telling "the machine moved" from "the code moved", by work that no change to the code can move."""

from dataclasses import dataclass
from statistics import median

from mambatile_suites.gate.interval import Ratio, Samples, ratio_of_medians
from mambatile_suites.gate.model import Calibration
from mambatile_suites.gate.wording import percent


@dataclass(frozen=True)
class Drift:
    copy: Ratio
    matmul: Ratio
    threshold: float
    host: float | None = None  # the host's time for fixed calls, new over old

    @property
    def slowdown(self) -> float:
        """The largest factor that the machine is shown to have lost; 1 if it has lost none."""
        return max((each.value for each in (self.copy, self.matmul) if each.low > 1 + self.threshold), default=1.0)

    @property
    def speedup(self) -> float:
        """The least share of its time that the fixed work is shown to take now; 1 if it has not got faster."""
        limit = 1 / (1 + self.threshold)
        return min((each.value for each in (self.copy, self.matmul) if each.high < limit), default=1.0)

    @property
    def unclear(self) -> bool:
        """Whether the calibration is too noisy to show a slowdown or to rule one out."""
        return self.slowdown == 1 and max(self.copy.high, self.matmul.high) > 1 + 2 * self.threshold

    def __str__(self) -> str:
        moves = f"a fixed copy's time changed by {percent(self.copy.value)}"
        moves += f" and a fixed matrix product's by {percent(self.matmul.value)}"
        if self.slowdown > 1 or self.speedup < 1:
            return f"The machine moved: {moves}. A baseline from this machine would be sharper."
        if self.unclear:
            return f"The calibration is too noisy to say whether the machine moved: {moves}."
        return f"The machine held still: {moves}."


def drift(new: Calibration | None, base: Calibration | None, threshold: float) -> Drift | None:
    if new is None or base is None or (new.copy_bytes, new.matmul_flops) != (base.copy_bytes, base.matmul_flops):
        return None
    return Drift(
        ratio_of_medians(Samples(new.copy_seconds), Samples(base.copy_seconds)),
        ratio_of_medians(Samples(new.matmul_seconds), Samples(base.matmul_seconds)),
        threshold,
        median(new.host_seconds) / median(base.host_seconds) if new.host_seconds and base.host_seconds else None,
    )
