"""Which configuration a benchmark replays."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from toy_space import ToySpace, step

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning import records
from mambatile_suites.bench import plan
from mambatile_suites.bench.configurations import OWN_AUTOTUNER, POLICY, RECORD, Sources
from mambatile_suites.core import implementation
from mambatile_suites.core.implementation import UnavailableError
from mambatile_suites.gate.model import Component, Stack
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.inputs import shape_of

GPU, CASE = Gpu("Toy", 90, 4), Case.parse("b1-l1024-h4-n64-bf16")
PEER = ToySpace(tuple(("works", ms) for ms in (1, 2, 3)))
OURS = replace(PEER, policy_ms=9)


def configuration(ms):
    return {"first": step(ms=ms), "second": step()}


def store(folder, space, ms, length=1024):
    record = records.Record(length, configuration(ms), 1e-3, None)
    records.write(folder, records.key_of(space, shape_of(CASE), GPU), record)


def with_triton(version):
    return Stack(version, [Component("Triton", None, version, None)], {})


def baseline(replayed, source, impl="it", triton="3.7.1"):
    details = SimpleNamespace(configuration=replayed, configuration_source=source)
    measurements = [SimpleNamespace(impl=impl, case=CASE.name, details=details)]
    return SimpleNamespace(measurements=measurements, header=SimpleNamespace(stack=with_triton(triton)))


def chosen(space, base=None, stored=(), tuned=False, impl="it"):
    entry = Sources(GPU, with_triton("3.7.1"), base, list(stored), tuned).entry(
        impl, space, CASE, has_autotuner=impl == "mamba_ssm"
    )
    return entry.configuration and entry.configuration["first"]["ms"], entry.source


def test_the_users_records_count_for_our_kernels_only_on_request():
    store(records.cache_folder(), OURS, 1)
    assert chosen(OURS) == (9, POLICY)
    assert chosen(OURS, tuned=True) == (1, RECORD)
    assert chosen(OURS, baseline(configuration(2), RECORD)) == (2, RECORD)
    assert chosen(OURS, baseline(configuration(2), RECORD), tuned=True) == (1, RECORD)


def test_a_baseline_of_the_policy_is_held_against_todays_policy():
    assert chosen(OURS, baseline(configuration(2), POLICY)) == (9, POLICY)


def test_a_configuration_of_older_kernels_gives_way_to_the_policy():
    assert chosen(OURS, baseline({"first": {"tile": 4}, "second": step()}, RECORD)) == (9, POLICY)


def test_a_peer_replays_the_baseline_then_stored_records_then_the_users(tmp_path):
    store(records.cache_folder(), PEER, 1)
    assert chosen(PEER, stored=[tmp_path]) == (1, RECORD)
    store(tmp_path, PEER, 2, length=16384)
    assert chosen(PEER, stored=[tmp_path]) == (2, "nearest tuning record (length 16384)")
    assert chosen(PEER, baseline(configuration(3), RECORD), [tmp_path]) == (3, RECORD)
    assert chosen(PEER, baseline(configuration(3), RECORD), [tmp_path], tuned=True) == (1, RECORD)


def test_a_peers_record_of_another_compiler_is_its_nearest_and_ours_is_not_used(tmp_path):
    store(tmp_path, replace(PEER, build="0"), 2)
    store(tmp_path, replace(PEER, build="0"), 3, length=16384)
    assert chosen(PEER, stored=[tmp_path]) == (2, "nearest tuning record (toy 0)")
    store(tmp_path, PEER, 1)
    assert chosen(PEER, stored=[tmp_path]) == (1, RECORD)
    store(records.cache_folder(), replace(OURS, build="0"), 1)
    assert chosen(OURS, tuned=True) == (9, POLICY)


def test_so_is_what_a_baseline_ran_with_another_compiler():
    older = baseline(configuration(3), RECORD, "mamba_ssm", triton="3.6.0")
    assert chosen(PEER, older, impl="mamba_ssm") == (3, "nearest tuning record (Triton 3.6.0)")


def test_no_peer_is_timed_untuned():
    assert chosen(PEER, impl="mamba_ssm") == (None, OWN_AUTOTUNER)
    with pytest.raises(UnavailableError, match="mambatile tune --impl tilegym"):
        chosen(PEER, impl="tilegym")


@pytest.mark.parametrize(("kernel", "kind"), [("kernel_cutlass_hopper_walk_0", "unavailable"), ("walk", None)])
def test_without_cute_dsl_a_case_whose_baseline_ran_it_is_not_timed_on_cutile(monkeypatch, kernel, kind):
    pytest.importorskip("cuda.tile")
    base, cuda = baseline(None, POLICY, "mambatile"), torch.device("cuda")
    vars(base.measurements[0].details).update(kernel_usage={kernel: None}, kernel_seconds={})
    monkeypatch.setattr(implementation, "cutile_absence", lambda device: None)
    monkeypatch.setattr(plan, "cute_obstacle", lambda device: "CuTe DSL is not installed.")
    found = plan._entry("mambatile", CASE, cuda, Sources(GPU, with_triton("3.7.1"), base, [], False), True, "")
    assert getattr(found, "kind", None) == kind
