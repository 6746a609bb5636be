"""What `mambatile tune` chooses to search, with the real spaces and a stand-in GPU."""

import pytest
import torch

pytest.importorskip("cuda.tile")

from mambatile.runtime.launch import Gpu, StandIn, standing_in
from mambatile.runtime.tuning import records
from mambatile.ssd.three_kernel import Config
from mambatile.ssd.tuning.spaces import SPACES
from mambatile_reference.peers import TILEGYM
from mambatile_reference.peers.tilegym import TileGymSpace
from mambatile_suites.bench import tuning
from mambatile_suites.core.grids import select, workload
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.operators.scan.inputs import shape_of

CPU, H100 = torch.device("cpu"), Gpu("H100", 90, 132)


def lengths(space, grid, force=False):
    with standing_in(StandIn("cpu", H100, print)):
        return [[shape.length for shape in each.shapes] for each in tuning.studies(space, select(grid), CPU, force)]


@pytest.mark.skipif(bool(TILEGYM.absence()), reason="TileGym is not installed")
def test_a_peer_is_searched_at_three_lengths_for_each_dstate_and_at_the_model_shapes_it_supports(capsys):
    assert lengths(TileGymSpace(), "published") == [[2**17, 2**14, 2**11]] * 4
    assert len(lengths(TileGymSpace(), "models")) == 7
    assert capsys.readouterr().out.count("unsupported") == 2


def test_ours_is_searched_at_every_length_that_lacks_a_record():
    shape = shape_of(select("quick")[0])
    record = records.Record(2048, SPACES["three-kernel"].policy(shape, H100), 1e-5, 1e-5)
    records.write(records.cache_folder(), records.key_of(SPACES["three-kernel"], shape, H100), record)
    assert lengths(SPACES["three-kernel"], "quick")[:2] == [[65536, 16384], [65536, 16384, 2048]]
    assert lengths(SPACES["three-kernel"], "quick", force=True)[0] == [65536, 16384, 2048]
    assert len(lengths(SPACES["three-kernel"], "published")[1]) == 9


def test_cases_of_the_gradients_search_the_backward_pass_and_other_operators_have_nothing(monkeypatch):
    monkeypatch.setattr("mambatile_suites.core.implementation.cutile_absence", lambda device: None)
    name, meta = "b1-l64-h2-n16-bf16", torch.device("meta")
    with standing_in(StandIn("meta", H100, print)):
        found = list(tuning.plan(workload(["mambatile"], None, [name, f"grad-{name}"], [], True), False, meta, False))
        with pytest.raises(CannotJudgeError, match="nothing to tune"):
            list(tuning.plan(workload([], "norm", [], [], True), True, meta, False))
    kind = "b1-h2-g1-p64-n16-bfloat16"
    assert [each.space.kind(each.shapes[0]) for each in found] == [kind, f"{kind}-grad"]


def test_the_search_tries_each_published_optimisation_both_ways():
    families = SPACES["three-kernel"].families(shape_of(select("quick")[0]), H100)
    for kernel in ("fwd_pass_state", "compute_out"):
        candidates = [each for family in families for each in family[kernel]]
        assert {each["swap"] for each in candidates} == {False, True}
        assert {bool(each["latency"]) for each in candidates} == {False, True}
    assert Config.from_dict({kernel: candidates[0] for kernel, candidates in families[0].items()}).layout.head_major
