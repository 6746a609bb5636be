"""The ratio of two medians or means, with a bootstrap interval."""

from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean, geometric_mean, median

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
TAIL = 25  # resamples left out at each end, for a 95% interval
EVENT_TICK = 32e-9  # the step in which CUDA events count


@dataclass(frozen=True)
class Ratio:
    """New over old: above 1 is slower."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Samples:
    seconds: list[float]
    rounds: int = 1
    tick: float = 0.0


def ratio_of_medians(new: Samples, old: Samples) -> Ratio:
    return _interval(*_resampled_ratio(new, old, seed=1))


def ratio_of_means(new: Samples, old: Samples) -> Ratio:
    """Return the ratio of the mean times. Unlike the median, a mean moves when a minority of the calls is slow."""
    resampled = _resampled(new, seed=1).mean(axis=1) / _resampled(old, seed=2).mean(axis=1)
    return _interval(fmean(new.seconds) / fmean(old.seconds), resampled, blur=1)


def geometric_mean_of_ratios(pairs: list[tuple[Samples, Samples]]) -> Ratio:
    """The pairs are the whole population: the interval covers their noise, and not the choice of them."""
    values, ratios, blurs = zip(*(_resampled_ratio(*pair, 1 + 2 * n) for n, pair in enumerate(pairs)), strict=True)
    return _interval(geometric_mean(values), np.exp(np.log(ratios).mean(axis=0)), geometric_mean(blurs))


def _resampled_ratio(new: Samples, old: Samples, seed: int) -> tuple[float, NDArray[np.float32], float]:
    new_median, old_median = median(new.seconds), median(old.seconds)
    # Samples that all fall on one tick resample to no spread at all, yet each median is only known to half a tick.
    blur = 1 + new.tick / new_median / 2 + old.tick / old_median / 2
    return new_median / old_median, _resampled_medians(new, seed) / _resampled_medians(old, seed + 1), blur


def _interval(value: float, resampled: NDArray[np.float32], blur: float) -> Ratio:
    ratios = np.sort(resampled)
    return Ratio(value, min(value, float(ratios[TAIL])) / blur, max(value, float(ratios[-1 - TAIL])) * blur)


def _resampled(samples: Samples, seed: int) -> NDArray[np.float32]:
    count = len(samples.seconds)
    rounds = samples.rounds if count % samples.rounds == 0 else 1  # someone has added or removed samples
    return np.array(samples.seconds, dtype=np.float32).take(_draws(rounds, count // rounds, seed))


def _resampled_medians(samples: Samples, seed: int) -> NDArray[np.float32]:
    drawn = _resampled(samples, seed)
    drawn.sort(axis=1)  # several times as fast as np.median
    size = drawn.shape[1]
    medians: NDArray[np.float32] = (drawn[:, (size - 1) // 2] + drawn[:, size // 2]) / 2
    return medians


@lru_cache(maxsize=32)
def _draws(rounds: int, each: int, seed: int) -> NDArray[np.int64]:
    """Indices of rounds drawn first and samples within them second, since the samples of one round move together."""
    random = np.random.default_rng(seed)
    # Drawing fewer than there are bounds the work on a huge file, and can only widen the interval.
    drawn_rounds = min(rounds, 256)
    drawn_each = min(each, 1024 // drawn_rounds)
    starts = random.integers(rounds, size=(RESAMPLES, drawn_rounds, 1)) * each
    return (starts + random.integers(each, size=(RESAMPLES, drawn_rounds, drawn_each))).reshape(RESAMPLES, -1)
