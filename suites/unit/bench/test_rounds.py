"""The pace of a race, on a model of a card whose power cap follows its recent load."""

import math
import random

import pytest
from synthetic_runs import measurement

from mambatile_suites.bench.nvml import Reading
from mambatile_suites.bench.rounds import Contender, race
from mambatile_suites.gate.timing import compare_times, unsteadiness


class Card:
    """Runs at 1500 MHz instead of 1980 while it has been busy for more than `limit` of the last half second."""

    def __init__(self, limit, others=0):
        self.limit, self.others, self.load, self.turns = limit, others, 0.0, []

    def read(self):
        capped = self.load > self.limit
        return Reading(1500 if capped else 1980, capped, self.others)

    def sleep(self, seconds):
        self.load *= math.exp(-seconds / 0.5)

    def run(self, seconds):
        taken = seconds * 1980 / self.read().sm_clock_mhz
        self.load = 1 - (1 - self.load) * math.exp(-taken / 0.5)
        return taken

    def race(self, *seconds, **details):
        def contender(index, each):
            def sample(count, warm):
                self.turns.append(index)
                return [self.run(each) for _ in range(warm + count)][warm:]

            return Contender(measurement(f"impl{index}", **details), sample)

        return race([contender(*each) for each in enumerate(seconds)], self.read, self.sleep)


@pytest.mark.parametrize(("limit", "rest"), [(0.7, 1), (0.35, 3), (0.15, 9)])
def test_rests_grow_until_the_cap_leaves_the_clock_alone(limit, rest):
    short, long = Card(limit).race(0.006, 0.019)
    assert (short.seconds, long.seconds) == (pytest.approx([0.006] * 64), pytest.approx([0.019] * 64))
    assert (long.details.rest, long.details.sm_clock_mhz) == (rest, [1980] * 8)


def test_a_cap_that_no_rest_lifts_is_recorded_and_is_no_disturbance():
    [capped] = Card(-1).race(0.019)
    assert (capped.details.power_capped, capped.details.rest, unsteadiness(capped, 0.03)) == (True, 1, None)


def test_a_race_rests_no_less_than_its_baseline_did():
    assert [Card(1).race(0.001, rest=rest)[0].details.rest for rest in (0, 3, 100)] == [1, 3, 9]


def test_a_shared_gpu_gets_one_try_and_is_in_doubt():
    [shared] = Card(1, others=1).race(0.001)
    assert (shared.details.rest, unsteadiness(shared, 0.03)) == (1, "another process was using the GPU")


def test_each_contender_goes_first_equally_often():
    card = Card(1)
    card.race(1e-5, 1e-5)
    turns = card.turns[1:3] + card.turns[4:]  # each one's first sample is taken alone, to learn its length
    assert turns == [0, 1, 1, 0] * 4


def erratic(seed, seconds=3e-3, **details):
    """Like our state kernel on a long sequence: at a steady clock, a call takes up to a fifth longer than the least."""
    chance = random.Random(seed)

    def sample(count, warm):
        return [seconds * (1 + 0.2 * chance.random() ** 2) for _ in range(count)]

    return Contender(measurement(floor_bytes=2**31, **details), sample)


def test_a_kernel_that_varies_by_itself_gets_more_rounds_and_no_longer_rests():
    steady = Contender(measurement("steady", floor_bytes=2**31), lambda count, warm: [9e-3] * count)
    races = [race([erratic(seed), steady], lambda: Reading(1980), lambda _: None) for seed in range(6)]
    for ours, theirs in races:
        assert (len(theirs.seconds), len(ours.seconds), ours.details.rest) == (24, 3 * ours.details.rounds, 1)
        assert ours.details.rounds > 8
        assert compare_times(ours, races[0][0], 0.03).outcome == "same"


@pytest.mark.parametrize(("seconds", "others"), [(0.5, 0), (3e-3, 1)])
def test_a_slow_kernel_or_a_shared_gpu_gets_no_more_rounds(seconds, others):
    [measured] = race([erratic(0, seconds)], lambda: Reading(1980, False, others), lambda _: None)
    assert measured.details.rounds == 8
    assert unsteadiness(measured, 0.03)
