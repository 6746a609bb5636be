"""Hands each measurement to pytest-benchmark, which stores it. `mambatile bench` runs this file."""

from dataclasses import asdict
from typing import Any

import pytest

from mambatile_suites.gate.model import Measurement


class Playback:
    """A timer that stands still, except that each benchmarked call moves it on by the next device time."""

    now = 0.0

    def __call__(self) -> float:
        return self.now

    def __repr__(self) -> str:  # stored with each benchmark
        return "playback of measured times"

    def rewind(self) -> None:
        self.now = 0.0  # so that end minus start is the sample to the last bit


PLAYBACK = Playback()


@pytest.mark.benchmark(timer=PLAYBACK)
def test_forward(benchmark: Any, impl: str, case: str, measurement: Measurement) -> None:
    samples = iter(measurement.seconds)

    def play() -> None:
        PLAYBACK.now = next(samples)

    benchmark.group, benchmark.extra_info = case, asdict(measurement.details)
    benchmark.pedantic(play, setup=PLAYBACK.rewind, rounds=len(measurement.seconds))
