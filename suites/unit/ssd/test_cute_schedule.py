"""The Hopper kernel's scheduling, which is plain Python, and the table that a cuTile kernel makes for requests."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mambatile_reference
from mambatile.runtime.launch import Gpu, Launch, run
from mambatile.ssd.cute import policy, schedule
from mambatile.ssd.cute.config import CONTROL_BYTES, MIX_STAGES, SHARED_BYTES, TILE_BYTES, VALUE_BYTES, L
from mambatile.ssd.cute.schedule import INVALID, KEPT, LINK, NOWHERE, RELAYED, SIGNAL, ZERO
from mambatile.ssd.problem import Shape

SEEDED = settings(derandomize=True, deadline=None, max_examples=60)


def shape_of(batch=1, length=4096, heads=80, groups=1, headdim=64, dstate=128, dtype=torch.bfloat16, gated=False):
    return Shape(batch, length, heads, groups, headdim, dstate, dtype, gated, 256)


def items_of(plan, length):
    return [
        [schedule.item_of(plan, block, index, length, True) for index in range(schedule.count_items(plan, block))]
        for block in range(plan.blocks)
    ]


@st.composite
def plans(draw):
    """All that the policy weighs for a shape."""
    shape = shape_of(draw(st.integers(1, 9)), draw(st.integers(1, 3000)), draw(st.integers(1, 90)))
    gpu, is_packed = Gpu("Hopper", 90, draw(st.sampled_from([1, 3, 16, 78, 114, 132]))), draw(st.booleans())
    found = [each.plan for config in policy.configs(shape) for each in policy.estimates(shape, config, is_packed, gpu)]
    return shape, gpu, found


@SEEDED
@given(plans())
def test_every_token_of_every_job_is_walked_once_from_the_right_state(drawn):
    shape, gpu, found = drawn
    assert all(plan.blocks <= gpu.multiprocessors for plan in found)
    for plan in (each for each in found if not each.is_chain):
        jobs = defaultdict(list)
        for item in (item for items in items_of(plan, shape.length) for item in items):
            jobs[item.batch, item.team].append(item)
        assert set(jobs) == {(batch, team) for batch in range(shape.batch) for team in range(plan.teams)}
        for (batch, _), items in jobs.items():
            items.sort(key=lambda item: item.begin)
            assert [item.begin for item in items] == [0, *(item.end for item in items[:-1])]
            assert (items[-1].end, items[-1].target) == (shape.length, batch)
            assert all(item.begin < item.end and item.begin % L == 0 for item in items)
            assert (items[0].origin, items[0].source) == (0, batch)
            for earlier, later in pairwise(items):
                if later.source == RELAYED:
                    assert (earlier.target, earlier.sync, earlier.flag) == (batch, SIGNAL, later.flag)
                    assert (later.origin, later.sync, plan.is_relay) == (later.begin, 1, True)
                else:
                    assert (later.origin, later.source, earlier.target, later.sync) == (0, batch, NOWHERE, 0)


@SEEDED
@given(st.integers(1, 3), st.integers(1, 3), st.integers(2, 40), st.integers(1, 9000), st.floats(0.3, 0.7))
def test_a_chain_walks_each_token_once_from_a_state_that_holds_every_earlier_one(batch, teams, segments, rest, saving):
    """A state is the list of what went into it."""
    length = segments * L + rest
    plan = schedule.in_a_chain(teams, batch * teams, math.ceil(length / L), segments, saving)
    links, walked, finals = {}, defaultdict(list), {}
    for items in items_of(plan, length):
        for item in items:
            job, whole = (item.batch, item.team), [item.batch, *((item.team, at) for at in range(0, item.end, L))]
            if item.source != KEPT:
                state = [] if item.source == ZERO else [item.source]
            for back in range(item.links):
                state = links[item.flag - 1 - back] + state
            state = state + [(item.team, at) for at in range(item.origin, item.end, L)]
            assert item.origin < item.end
            assert item.begin == item.end or state == whole
            assert (item.target == LINK) == (item.sync == SIGNAL)
            walked[job] += range(item.begin, item.end)
            if item.target == LINK:
                links[item.flag] = state
            elif item.target != NOWHERE:
                finals[job] = item.target, item.end
    assert walked == {(row, team): [*range(length)] for row in range(batch) for team in range(teams)}
    assert finals == {job: (job[0], length) for job in walked}


def test_a_chains_blocks_end_together_and_sooner_than_segments():
    def times(plan):
        cost = [[0.4 * (e.begin - e.origin) + e.end - e.begin for e in items] for items in items_of(plan, 1000 * L)]
        return [sum(each) / L for each in cost]

    chained = times(schedule.in_a_chain(8, 8, 1000, 4, 0.6))
    assert max(chained) - min(chained) < 2
    assert max(chained) < 0.7 * max(times(schedule.in_segments(8, 8, 1000, 4, 0.6)))


@SEEDED
@given(plans())
def test_one_sm_that_runs_the_blocks_in_order_never_waits(drawn):
    shape, _, found = drawn
    for plan in found:
        raised = set()
        for item in (item for items in items_of(plan, shape.length) for item in items):
            assert item.sync <= 0 or item.flag in raised
            assert raised.issuperset(range(item.flag - item.links, item.flag))
            if item.sync == SIGNAL:
                assert 0 <= item.flag < plan.blocks
                assert item.flag not in raised
                raised.add(item.flag)


def test_a_relay_shares_the_chunks_evenly_and_hands_each_state_over_before_it_is_needed():
    plan = schedule.in_a_relay(teams=40, jobs=160, chunks=64, sms=132)
    raised, needed, ends = {}, {}, []
    for items in items_of(plan, 4096):
        times = [0, *accumulate((item.end - item.begin) // L for item in items)]
        raised |= {item.flag: end for item, end in zip(items, times[1:], strict=True) if item.sync == SIGNAL}
        needed |= {item.flag: start for item, start in zip(items, times, strict=False) if item.sync > 0}
        ends.append(times[-1])
    assert max(ends) == math.ceil(160 * 64 / 132)
    assert raised.keys() == needed.keys()
    assert all(raised[flag] <= needed[flag] for flag in raised)


def test_segments_end_together_if_catching_up_takes_what_the_plan_assumes():
    plan = schedule.in_segments(teams=8, jobs=8, chunks=1000, segments=4, saving=0.6)
    times = [(0.4 * item.begin + item.end - item.begin) / L for (item,) in items_of(plan, 1000 * L)]
    assert max(times) - min(times) < 1.5


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dstate", [64, 128, 256])
def test_every_configuration_fits_an_sm(dstate, dtype, gated):
    for config in policy.configs(shape_of(dstate=dstate, dtype=dtype, gated=gated)):
        stages, tiles = config.stages, config.tiles
        buffers = (stages + 1) * tiles + stages * (2 * dstate // 64 + tiles * gated) + MIX_STAGES * tiles
        assert buffers * TILE_BYTES + (stages + 1) * tiles * VALUE_BYTES + CONTROL_BYTES <= SHARED_BYTES
        assert 2 <= stages < 7
        feeding, mixing, walking = config.registers
        at_launch = 65536 // (128 * (2 + tiles)) // 8 * 8
        assert feeding + mixing + tiles * walking <= at_launch * (2 + tiles)


def test_tiles_are_paired_only_within_a_group():
    def widest(**sizes):
        return policy.configs(shape_of(**sizes))[-1].tiles

    assert (widest(heads=6, groups=3), widest(heads=6, groups=2), widest(heads=6, groups=2, headdim=128)) == (2, 1, 2)


def listed(lengths, slots=None, has_state=None, at_once=8, padding=0, is_given=False, ends=None):
    """Return the table's rows, and the output."""
    items = pytest.importorskip("mambatile.prefill.items")
    ends = torch.tensor(ends or [0, *accumulate(lengths)])
    table = torch.full((2 + len(lengths) + at_once, items.COLUMNS), -99, dtype=torch.int32)
    flags, y = torch.ones(600, dtype=torch.int32), torch.ones(1, sum(lengths) + padding, 2, 8)
    chosen = [torch.zeros(1) if each is None else torch.tensor(each) for each in (slots, has_state)]
    options = (slots is not None, has_state is not None, is_given)
    arguments = (ends, torch.empty(len(lengths) + 2, 1), *chosen, table, flags, y, at_once, -1.0, *options)
    with mambatile_reference.interpret():
        run([Launch(items.list_items, (len(ends) + 1,), arguments)], y.device)
    assert not flags.any()
    return [schedule.Item(0, 0, *row[:7]) for row in table[1 : 1 + table[0, 0]].tolist()], y


@settings(SEEDED, max_examples=25)
@given(st.lists(st.integers(0, 100) | st.integers(0, 5000), min_size=1, max_size=6), st.integers(1, 16))
def test_the_table_walks_each_request_once_and_its_last_segment_waits_only_for_earlier_rows(lengths, at_once):
    rows, _ = listed(lengths, at_once=at_once)
    spans = [(number, *span) for number, span in enumerate(pairwise([0, *accumulate(lengths)])) if span[0] < span[1]]
    for number, begin, end in sorted(spans, key=lambda span: -math.ceil((span[2] - span[1]) / L)):
        count = sum(row.origin == begin for row in rows)
        (*others, last), rows = rows[:count], rows[count:]
        assert [row.begin for row in (*others, last)] == [begin, *(row.end for row in others)]
        assert all(row.begin < row.end and (row.begin - begin) % L == 0 for row in (*others, last))
        assert (last.end, last.source, last.target, last.sync) == (end, number, number, len(others))
        assert all(row[5:9] == (number, NOWHERE, last.flag, SIGNAL) for row in others)
        assert not others or last.flag < at_once
    assert not rows


def test_only_a_request_that_would_outlast_the_others_is_cut():
    rows, _ = listed([100, 6400, 100], at_once=8)
    assert [row.origin for row in rows] == [100] * 4 + [0, 6500]


@pytest.mark.parametrize(("is_given", "sources"), [(False, [5, ZERO, ZERO, INVALID]), (True, [0, ZERO, 2, INVALID])])
def test_the_table_follows_the_rules_for_slots(is_given, sources):
    rows, _ = listed([1, 1, 1, 1], [5, 0, -1, 6], [True, False, True, True], is_given=is_given)
    assert [row.source for row in rows] == sources
    assert [row.target for row in rows] == [5, 0, NOWHERE, NOWHERE]


def test_padding_gets_zeros_and_an_unsound_cu_seqlens_gives_nan_and_no_work():
    _, y = listed([3, 4], padding=70)
    assert y[0, :7].eq(1).all()
    assert not y[0, 7:].any()
    rows, y = listed([3, 4], padding=70, ends=[0, 5, 4])
    assert not rows
    assert y.isnan().all()
