"""What "slower" means: one measurement's time against its baseline's."""

from dataclasses import dataclass
from statistics import median
from typing import Literal

from mambatile_suites.gate.interval import EVENT_TICK, Ratio, Samples, ratio_of_means, ratio_of_medians
from mambatile_suites.gate.model import Measurement
from mambatile_suites.gate.wording import interval

Outcome = Literal["faster", "same", "slower", "inconclusive"]

THRESHOLD = 0.03
FEWEST_SAMPLES = 5
CLOCK_SPREAD = 0.03
CAPPED_CLOCK_SPREAD = 0.10  # between the earlier and the later rounds
REPLAY_SHIFT = 0.5e-6  # seconds by which the replay of one graph differs between two processes


@dataclass(frozen=True)
class Timing:
    ratio: Ratio
    outcome: Outcome
    doubt: str | None = None  # why it is inconclusive
    shifted: bool = False  # it is the same only because its kernels are
    by_mean: bool = False  # the ratio is of the means: the median held, and a minority of the calls is slow


def compare_times(new: Measurement, base: Measurement, threshold: float) -> Timing:
    # Equal samples are one measurement, however noisy: a run does not differ from itself.
    ratio = Ratio(1, 1, 1) if new.seconds == base.seconds else ratio_of_medians(samples(new), samples(base))
    doubt = disturbance(new)
    if doubt is None and (earlier := disturbance(base)):
        doubt = f"in the baseline, {earlier}"
    if doubt:
        if _beyond_the_clocks(new, base, ratio, threshold):
            return Timing(ratio, "slower")
        return Timing(ratio, "inconclusive", doubt)
    outcome = classify(ratio, threshold)
    if outcome != "slower" and (tail := _slow_tail(new, base, ratio, threshold)):
        return Timing(tail, "slower", by_mean=True)
    if outcome != "same" and _only_the_replay_moved(new, base, ratio, threshold):
        return Timing(ratio, "same", shifted=True)
    if outcome == "inconclusive":
        return Timing(ratio, outcome, f"the interval lies on both sides of the {100 * threshold:g}% threshold")
    return Timing(ratio, outcome)


def samples(measurement: Measurement) -> Samples:
    details = measurement.details
    return Samples(measurement.seconds, details.rounds, 0.0 if details.timer == "wall" else EVENT_TICK)


def classify(ratio: Ratio, threshold: float) -> Outcome:
    if ratio.low > 1 + threshold:
        return "slower"
    if ratio.high < 1 / (1 + threshold):
        return "faster"
    # Two processes alone can differ by most of the threshold, so the interval's far end gets half as much again.
    if ratio.value <= 1 + threshold and ratio.high <= 1 + 1.5 * threshold:
        return "same"
    return "inconclusive"


def disturbance(measurement: Measurement) -> str | None:
    """Why these samples cannot be trusted, whatever their spread."""
    details, clocks = measurement.details, measurement.details.sm_clock_mhz
    if details.other_processes > 0:
        return "another process was using the GPU"
    if details.throttled:
        return f"the GPU was throttled ({', '.join(details.throttled)})"
    if len(measurement.seconds) < FEWEST_SAMPLES:
        return f"there are fewer than {FEWEST_SAMPLES} samples"
    levels, allowed = list[float](clocks), CLOCK_SPREAD
    # A GPU holds a steady power cap by moving its clock all the time, so there only a lasting shift counts.
    if details.power_capped and (half := len(clocks) // 2):
        levels, allowed = [median(clocks[:half]), median(clocks[half:])], CAPPED_CLOCK_SPREAD
    if levels and min(levels) < max(levels) * (1 - allowed):
        return f"the GPU's clock shifted between {min(levels):.0f} and {max(levels):.0f} MHz"
    return None


def against_its_twin(measurement: Measurement) -> Ratio:
    """How another run with the same spread would compare."""
    return ratio_of_medians(samples(measurement), samples(measurement))


def unsteadiness(measurement: Measurement, threshold: float) -> str | None:
    """Why these samples could not serve as a baseline: a disturbance, or their own spread."""
    doubt = disturbance(measurement)
    # Wall times on a CPU are seldom this steady, and such a baseline serves only for trying the gate out.
    if doubt is None and measurement.details.timer != "wall":
        twin = against_its_twin(measurement)
        if classify(twin, threshold) == "inconclusive":
            return f"a run just like it would differ by {interval(twin)}, too much for the threshold"
    return doubt


def _slow_tail(new: Measurement, base: Measurement, medians: Ratio, threshold: float) -> Ratio | None:
    """Return the ratio of the means, if its whole interval is past the threshold on top of what the median lost."""
    means = ratio_of_means(samples(new), samples(base))
    return means if means.low > (1 + threshold) * max(1, medians.value) else None


def _only_the_replay_moved(new: Measurement, base: Measurement, ratio: Ratio, threshold: float) -> bool:
    """On a call of a few microseconds that passes the threshold. The profiler times the kernels without it."""
    now, before = new.details.kernel_seconds, base.details.kernel_seconds
    if new.details.timer != "graph" or not before or not now or now.keys() != before.keys():
        return False
    share = REPLAY_SHIFT / median(base.seconds)
    is_small = abs(ratio.value - 1) <= share and ratio.high <= 1 + 1.5 * share
    return is_small and abs(sum(now.values()) - sum(before.values())) <= threshold * sum(before.values())


def _beyond_the_clocks(new: Measurement, base: Measurement, ratio: Ratio, threshold: float) -> bool:
    """A clock can stretch time by its own ratio at most. Another process or a hardware brake has no such bound."""
    clocks = new.details.sm_clock_mhz + base.details.sm_clock_mhz
    if new.details.other_processes > 0 or new.details.throttled:
        return False
    if min(len(new.seconds), len(base.seconds)) < FEWEST_SAMPLES or not clocks:
        return False
    return ratio.low * min(clocks) > (1 + threshold) * max(clocks)
