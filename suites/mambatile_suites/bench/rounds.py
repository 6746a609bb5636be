"""Interleaved timing on the GPU, at a pace that keeps its clock steady.

A card that is kept busy reaches its power cap within a few hundred milliseconds, and then moves its clock by a
quarter. So it works in short bursts with rests between them, and a case whose clock still moves gets longer rests.

Rests do nothing for a kernel whose own time varies from call to call. That one gets more rounds.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from mambatile_suites.bench.nvml import Reading
from mambatile_suites.gate.merge import pool
from mambatile_suites.gate.model import Measurement
from mambatile_suites.gate.timing import CLOCK_SPREAD, THRESHOLD, against_its_twin, disturbance

ROUNDS, MOST_ROUNDS = 8, 128
PRECISION = THRESHOLD / 2  # the rounds double until the interval against a like run ends within this
ENOUGH_SECONDS = 5.0  # or until the samples add up to this
SAMPLES, FEWER_SAMPLES = 8, 3  # in a round
LARGE_BYTES = 2**30  # a case that moves more gets the fewer; by size and not by time, so that all its runs agree
BURST_SECONDS = 0.01
RESTS = (1.0, 3.0, 9.0)  # for each try: idle time as a multiple of busy time
COOLING_STEP, COOLING_STEPS = 0.1, 15


@dataclass(frozen=True)
class Contender:
    blank: Measurement  # all but the samples and what NVML says; its rest is the least to take
    sample: Callable[[int, bool], list[float]]  # that many, after one uncounted run if the flag is set


def race(
    contenders: list[Contender], read: Callable[[], Reading], sleep: Callable[[float], None] = time.sleep
) -> list[Measurement]:
    """The first try whose clock is steady, or else the last. Tries are never mixed, and no sample is dropped."""
    if all(each.blank.details.timer == "wall" for each in contenders):
        return _rounds(contenders, ROUNDS, 0, read, sleep)
    least = min(max(each.blank.details.rest for each in contenders), RESTS[-1])
    for rest in (rest for rest in RESTS if rest >= least):
        for _ in range(COOLING_STEPS):  # checking the outputs was hard work
            if not (rested := read()).power_capped and not rested.throttled:
                break
            sleep(COOLING_STEP)
        measured = _rounds(contenders, ROUNDS, rest, read, sleep)
        shared = any(each.details.other_processes for each in measured)  # which no rest would cure
        if shared or not any(disturbance(each) or _throttled(each, rested) for each in measured):
            break

    rounds, vague = ROUNDS, list(range(len(contenders)))
    while rounds < MOST_ROUNDS and (vague := [index for index in vague if _needs_more(measured[index])]):
        more = _rounds([contenders[index] for index in vague], rounds, rest, read, sleep)
        for index, each in zip(vague, more, strict=True):
            measured[index] = pool(measured[index], each)
        rounds *= 2
    return measured


def _needs_more(measurement: Measurement) -> bool:
    if disturbance(measurement) or sum(measurement.seconds) > ENOUGH_SECONDS:
        return False
    return against_its_twin(measurement).high > 1 + PRECISION


def _throttled(measurement: Measurement, rested: Reading) -> bool:
    """A cap that moves the clock is no reason to doubt the samples, but they are sharper without it."""
    clocks = measurement.details.sm_clock_mhz
    return bool(clocks) and min(clocks) < max(rested.sm_clock_mhz or 0, *clocks) * (1 - CLOCK_SPREAD)


def _rounds(
    contenders: list[Contender], rounds: int, rest: float, read: Callable[[], Reading], sleep: Callable[[float], None]
) -> list[Measurement]:
    seconds: list[list[float]] = [[] for _ in contenders]
    readings: list[list[Reading]] = [[] for _ in contenders]
    order = list(range(len(contenders)))
    for _ in range(rounds):
        for index in order:
            contender, taken = contenders[index], seconds[index]
            end = len(taken) + (FEWER_SAMPLES if contender.blank.details.floor_bytes > LARGE_BYTES else SAMPLES)
            while len(taken) < end:
                fitting = int(BURST_SECONDS / median(taken)) if taken else 1
                count = max(1, min(fitting, end - len(taken)))
                warm = fitting > SAMPLES or not taken  # a long call does not notice what ran before it
                taken += contender.sample(count, warm)
                if len(taken) == end:
                    readings[index].append(read())  # before the rest, while the clock is the one that it ran at
                sleep(rest * (count + warm) * median(taken))
        order = order[1:] + order[:1]  # nobody always goes first
    return [_filled(*each, rest) for each in zip(contenders, seconds, readings, strict=True)]


def _filled(contender: Contender, seconds: list[float], readings: list[Reading], rest: float) -> Measurement:
    details = replace(
        contender.blank.details,
        rounds=len(readings),
        rest=rest,
        sm_clock_mhz=[reading.sm_clock_mhz for reading in readings if reading.sm_clock_mhz],
        power_capped=any(reading.power_capped for reading in readings),
        other_processes=max(reading.other_processes for reading in readings),
        throttled=sorted({reason for reading in readings for reason in reading.throttled}),
    )
    return replace(contender.blank, seconds=seconds, details=details)
