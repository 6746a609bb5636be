"""The measuring half of `reproduce`, on a CPU: tiny cases, with the PyTorch backend standing in for every kernel."""

from contextlib import nullcontext
from dataclasses import asdict, replace

import pytest
import torch
from synthetic_runs import STACK
from toy_space import ToySpace, step

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning import records
from mambatile_reference import interpret
from mambatile_suites.bench import measure, plan, store, tuning
from mambatile_suites.core import registry
from mambatile_suites.gate.findings import missing
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import Expectation
from mambatile_suites.operators.scan.grids import GRIDS
from mambatile_suites.operators.scan.inputs import make_inputs, shape_of
from mambatile_suites.reproduce import ablation, live
from mambatile_suites.reproduce.evidence import read_evidence
from mambatile_suites.reproduce.verdict import agreement

pytest.importorskip("cuda.tile")
from mambatile.ssd.three_kernel import Config
from mambatile.ssd.tuning.spaces import SPACES

CPU, H100, A100 = torch.device("cpu"), Gpu("H100", 90, 132), Gpu("A100", 80, 108)
POINT = shape_of(Case.parse("b4-l2048-h8-n64-bf16"))


class InProcess(nullcontext):
    def __init__(self, timed, stop_at=None):
        super().__init__(self)
        self.timed, self.stop_at = timed, stop_at

    def call(self, function, *arguments, timeout=None):
        if function is measure.measure_case:
            if len(self.timed) == self.stop_at:
                raise KeyboardInterrupt
            self.timed.append(arguments[0][0].case.length)
        return function(*arguments)

    def restart(self):
        pass


@pytest.fixture
def setup(tmp_path, monkeypatch):
    def stand_in(name, device, *_):
        return registry.resolve("mambatile-torch", device)

    def planned(request, device, stack):
        job, base = plan.plan(
            replace(request, impls=request.impls or ["mambatile", "mamba_ssm", "tilegym"]), device, stack
        )
        return replace(
            job,
            entries=[replace(each, configuration=SPACES["three-kernel"].policy(POINT, A100)) for each in job.entries],
        ), base

    for module in (plan, measure):
        monkeypatch.setattr(module, "resolve_for_timing", stand_in)
    for name, value in {"plan": planned, "precompile": lambda *_: None}.items():
        monkeypatch.setattr(live, name, value)
    monkeypatch.setattr(live.Setup, "tune_peers", lambda *_: None)
    monkeypatch.setattr(store, "complete", lambda _: None)
    tiny = {"published": ("l4", "l5"), "ablation": ("l6",), "chunks": ("l7", "l7-c256")}
    for grid, words in tiny.items():
        monkeypatch.setitem(GRIDS, grid, [f"b1-{word}-h1-p4-n4-fp32" for word in words])
    (tmp_path / "none").mkdir(exist_ok=True)
    return live.Setup(CPU, STACK, tmp_path, tmp_path / "none", tuned=False, threshold=0.05)


def test_an_interrupted_reproduction_resumes_and_times_each_case_once(setup, monkeypatch):
    parts, timed = ["published", "repeat", "ablation", "chunks"], []
    monkeypatch.setattr(live, "disagreements", lambda *_: [])  # a CPU's times do differ
    monkeypatch.setattr(live, "Timer", lambda: InProcess(timed, stop_at=3))
    setup.measure(parts, resume=False)
    assert [len(missing(run)) for run in read_evidence(setup.out).values()] == [0, 4, 8, 4]

    monkeypatch.setattr(live, "Timer", lambda: InProcess(timed))
    setup.measure(parts, resume=True)
    evidence = read_evidence(setup.out)
    assert timed == [4, 5, 4, 5, 6, 7, 7]
    assert [len(run.measurements) for run in evidence.values()] == [8, 8, 8, 4]
    assert evidence["published"].header.gated == ["mambatile"]
    ours = [each.details for each in evidence["published"].measurements if each.impl == "mambatile-three-kernel"]
    assert [each.configuration["layout"]["chunk"] for each in ours] == [128, 128]  # this policy's is 64
    assert all(row[3] != "not measured" for row in ablation.worth_table(evidence["ablation"], 0.03).rows)


def test_a_point_on_which_the_runs_differ_is_measured_once_more_in_both(setup, monkeypatch):
    timed, point = [], Case.parse("b1-l5-h1-p4-n4-fp32").name
    monkeypatch.setattr(live, "disagreements", lambda *given: [("tilegym", point)] if given[2] == 0.05 else [])
    monkeypatch.setattr(live, "Timer", lambda: InProcess(timed))
    monkeypatch.setattr(live, "unsteadiness", lambda *_: None)
    setup.measure(["published", "repeat"], resume=False)
    runs = read_evidence(setup.out).values()
    assert timed == [4, 5, 4, 5, 5, 5]
    assert [{each.case for each in run.measurements if each.details.attempt == 2} for run in runs] == [{point}] * 2
    assert "with 1 point measured again" in str(agreement(*runs, 0.03))


def test_each_variant_switches_one_optimisation_and_still_computes_the_scan():
    tuned = SPACES["three-kernel"].policy(POINT, H100)
    variants = ablation.variants(tuned, asdict(Config()))
    changes = [
        {key for kernel in tuned for key in tuned[kernel] if variant[kernel][key] != tuned[kernel][key]}
        for variant in variants.values()
    ]
    assert changes[:4] == [{"latency"}, {"swap", "headdim_tile", "dstate_tile"}, {"swap"}, {"head_major"}]
    assert changes[4]
    assert not changes[4] & {"latency", "swap", "head_major"}
    assert changes[5] == changes[4] | {"latency", "swap", "head_major"}

    inputs = make_inputs(Case.parse("b1-l200-h2-n64-bf16-slow-D-init"), CPU)
    expectation = Expectation(inputs)
    for variant in variants.values():
        with interpret(), SPACES["three-kernel"].configured(variant) as function:
            assert expectation.judge(function(**inputs), True).fault is None


def test_a_peer_is_tuned_only_where_no_record_is_near(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "gpu_of", lambda _: H100)
    space, cases = ToySpace((("works", 1),)), [Case.parse(f"b1-l{2**power}-h4-n64-bf16") for power in range(10, 17)]
    record = records.Record(8192, {"first": step(ms=1), "second": step()}, 1e-3, None)
    records.write(tmp_path, records.key_of(space, shape_of(cases[0]), H100), record)
    assert [case.length for case in tuning.unserved(space, cases, [tmp_path], CPU)] == [1024, 65536]
