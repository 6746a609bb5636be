"""Hands each measurement to pytest-benchmark, which stores it. `mambatile bench` runs this file."""

from dataclasses import asdict
from typing import Any

import pytest

from mambatile_suites.benchmarks.plugin import Bench
from mambatile_suites.gate.model import Skip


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
def test_forward(benchmark: Any, bench: Bench, impl: str, case: str) -> None:
    result = bench.result(impl, case)
    if isinstance(result, Skip):
        pytest.skip(f"{result.kind}: {result.reason}")
    samples = iter(result.seconds)

    def play() -> None:
        PLAYBACK.now = next(samples)

    benchmark.group, benchmark.extra_info = case, asdict(result.details)
    benchmark.pedantic(play, setup=PLAYBACK.rewind, rounds=len(result.seconds))
