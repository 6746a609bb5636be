"""The backend `cute` on the host: what it takes, when `auto` takes it, and its compiled kernels."""

import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import mambatile
import mambatile_reference
from mambatile.runtime import backends
from mambatile.runtime.cute import kernels, toolchain
from mambatile.runtime.cute.kernels import CuteKernel
from mambatile.runtime.cutile_internals import kernel_function
from mambatile.runtime.launch import Gpu
from mambatile.runtime.setup_fault import SetupFault
from mambatile.ssd.backward.cute import call as backward
from mambatile.ssd.cute import policy
from mambatile.ssd.cute.call import Arrays
from mambatile.ssd.cute.config import DSTATE_TILES, Config
from mambatile.ssd.problem import Shape
from mambatile_suites.core import registry
from mambatile_suites.core.recording import meta_inputs, record
from mambatile_suites.kernel_checks.compilation.launches import built_in_launches
from mambatile_suites.kernel_checks.compilation.resources import Resources, scheduling_fault
from mambatile_suites.operators.scan.implementations import CUTE_CASES, CUTE_GRADIENT_CASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CuTe DSL has wheels only for Linux")
H100 = Gpu("H100", 90, 132)
MODEL = "b4-l4096-h80-n128-bf16-D-init"
EVERY_CONFIG = {
    config
    for dtype in (torch.bfloat16, torch.float16)
    for dstate in DSTATE_TILES
    for gated in (False, True)
    for config in policy.configs(Shape(1, 1, 2, 1, 64, dstate, dtype, gated, 1))
}
EVERY_BACKWARD_CONFIG = set(map(backward.Config, backward.DSTATE_TILES))


def launches_of(name, backend="auto", gpu=H100):
    found = []
    record(registry.parse_case(name), backend, gpu, found)
    return found


def on_cute(launches):
    return [each for each in launches if isinstance(each.kernel, CuteKernel)]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("b4-l4096-h80-n128-fp32", "runs in float32"),
        ("b4-l4096-h80-n128-bf16-mixB", "runs in float32"),
        ("b4-l4096-h80-p20-n128-bf16", "headdim is 20"),
        ("b4-l4096-h80-p256-n128-bf16", "headdim is 256"),
        ("b4-l4096-h80-n512-bf16", "dstate is 512"),
        ("b4-l4096-h80-n128-bf16-z-mixz", "z is torch.float"),
        ("b1-l4096-h80-n128-bf16-packed-varlen", "each sequence's state"),
        ("prefill-r4-l4096-h80-n128-bf16-strided", "states has the strides"),
    ],
)
def test_it_declines_with_a_reason_and_auto_then_takes_cutile(name, reason):
    with pytest.raises(NotImplementedError, match=reason):
        launches_of(name, "cute")
    found = launches_of(name)
    assert found
    assert not on_cute(found)


def test_auto_takes_it_for_a_model_on_hopper_alone_and_cutile_never_does():
    assert [each.kernel.name for each in launches_of(MODEL)] == ["hopper_walk"]
    assert on_cute(launches_of("layer-b4-l4096-h80-n128-bf16-norm"))
    assert not on_cute(launches_of(MODEL, "cutile"))
    assert not on_cute(launches_of(MODEL, gpu=Gpu("B200", 100, 148)))
    with pytest.raises(backends.BackendUnavailableError, match="this GPU is sm_100"):
        launches_of(MODEL, "cute", Gpu("B200", 100, 148))


@pytest.mark.parametrize(("layout", "copied"), [("proj", ""), ("sliced", ""), ("strided", "xBCz")])
def test_slices_of_a_projection_are_not_copied(layout, copied):
    name = f"b2-l4001-h24-n128-bf16-z-bias-softplus-{layout}"
    inputs, (launch,) = meta_inputs(registry.parse_case(name)), launches_of(name, "cute")
    given = Arrays._make(launch.arguments[: len(Arrays._fields)])
    assert "".join(name for name in "xBCz" if getattr(given, name) is not inputs[name]) == copied


def test_auto_chains_one_head_of_a_very_long_row_and_takes_cutile_if_that_is_packed():
    (each,) = launches_of("b1-l262144-h1-n128-bf16")
    assert each.arguments[-3].is_chain
    assert not on_cute(launches_of("b1-l262144-h1-n128-bf16-packed"))


def test_the_backend_of_a_request_does_not_depend_on_its_batch():
    for heads in (1, 8, 16, 128):
        sizes = ((1, 1), (1, 65536), (300, 400), (9, 9000))
        assert len({bool(on_cute(launches_of(f"prefill-r{r}-l{n}-h{heads}-n128-bf16"))) for r, n in sizes}) == 1


def test_it_has_no_interpreter():
    inputs = registry.load("scan").make_inputs(registry.parse_case("b1-l8-h1-n64-bf16"), torch.device("cpu"))
    refused = pytest.raises(backends.BackendUnavailableError, match="no interpreter")
    with mambatile_reference.interpret(), mambatile.backend("cute"), refused:
        mambatile.mamba_chunk_scan_combined(**inputs)


def test_without_cute_dsl_auto_says_once_why_it_uses_cutile(monkeypatch):
    monkeypatch.setattr(toolchain, "obstacle", lambda: SetupFault("CuTe DSL is not installed.", "pip install it"))
    monkeypatch.setattr(backends, "gpu_obstacle", lambda device: None)
    monkeypatch.setattr(backends, "gpu_of", lambda device: H100)
    monkeypatch.setattr(backends, "_warned", set())
    module = SimpleNamespace(yields=lambda problem: False)
    offered = {"cute": backends.on_cute(lambda: module), "cutile": backends.Backend("cutile", id)}
    problem = SimpleNamespace(x=SimpleNamespace(device=torch.device("cuda")))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [backends.choose(offered, problem, problem.x.device, None).name for _ in range(2)] == ["cutile"] * 2
    assert [str(each.message) for each in caught] == [
        "mambatile is using cuTile, and not its faster Hopper kernel: "
        "CuTe DSL is not installed. To fix it: pip install it"
    ]


@pytest.mark.parametrize("sms", [114, 132])
def test_its_own_cases_reach_every_configuration_and_every_kind_of_plan(sms):
    found = [each for case in CUTE_CASES for each in launches_of(case.name, "cute", Gpu("Hopper", 90, sms))]
    plans = [each.arguments[-3] for each in found]
    assert {each.kernel.config for each in found} == EVERY_CONFIG
    kinds = {(plan.is_relay, plan.segments > 1) for plan in plans if not plan.is_chain}
    assert kinds == {(False, False), (True, False), (False, True)}
    chained = {each.kernel.config for each in found if each.arguments[-3].is_chain}
    assert {(each.dtype, each.dstate_tile, each.tiles) for each in chained} == set(policy.PACES)


def fused_in(name, backend="auto", gpu=H100):
    return [each for each in on_cute(launches_of(name, backend, gpu)) if each.kernel.name == "hopper_gradients"]


def test_the_backward_pass_is_fused_for_a_model_and_its_layer_on_hopper():
    assert fused_in(f"grad-{MODEL}")
    assert fused_in("layergrad-b4-l4096-h80-n128-bf16-norm-packed")
    assert not fused_in(f"grad-{MODEL}", "cutile")
    assert not fused_in(f"grad-{MODEL}", gpu=Gpu("B200", 100, 148))


@pytest.mark.parametrize("words", ["n256-bf16", "n128-fp16", "n128-bf16-Dp", "n128-bf16-misaligned", "n64-bf16-only.x"])
def test_other_backward_passes_are_cutiles(words):
    assert launches_of(f"grad-b2-l300-h4-{words}")
    assert not fused_in(f"grad-b2-l300-h4-{words}")


@pytest.mark.parametrize(
    ("words", "is_one"),
    [
        ("h4-n64-bf16", True),
        ("h80-n128-bf16", True),
        ("h40-n128-bf16", False),
        ("h4-n64-bf16-z", False),
        ("h4-n64-bf16-packed", False),
    ],
)
def test_the_two_walks_of_a_fused_backward_pass_share_a_launch_where_that_costs_nothing(words, is_one):
    kernels = (each.kernel for each in launches_of(f"grad-b2-l300-{words}"))
    walks = ["both_walks"] if is_one else ["fwd_pass_state"] * 2
    names = [kernel_function(each).__name__ for each in kernels if not isinstance(each, CuteKernel)]
    assert [name for name in names if name in ("both_walks", "fwd_pass_state")] == walks


def test_no_run_has_so_many_heads_that_the_stash_would_drift():
    (each,) = fused_in("grad-b132-l128-h200-p128-n64-bf16")
    assert each.arguments[-3].splits >= 4


def test_the_backward_kernels_cases_reach_its_configurations_and_ways_to_deal_items():
    found = [each for case in CUTE_GRADIENT_CASES for each in fused_in(case.name)]
    sizes = [each.arguments[-3] for each in found]
    assert {each.kernel.config for each in found} == EVERY_BACKWARD_CONFIG
    assert {each.splits > 1 for each in sizes} == {backward.count_items(e) > e.blocks for e in sizes} == {False, True}


@pytest.mark.parametrize("splits", [1, 2, 5])
def test_the_backward_kernels_items_take_each_head_of_each_chunk_once(splits):
    sizes = backward.Sizes(2, 300, 15, 3, 64, 64, 0, 3, splits, 4)
    items = [backward.item_of(sizes, number) for number in range(backward.count_items(sizes))]
    taken = [(each.batch, each.token, each.group, head) for each in items for head in range(each.first, each.stop)]
    assert taken == [(row, token, head // 5, head) for row in (0, 1) for token in (0, 128, 256) for head in range(15)]


def test_the_compile_check_has_every_configuration_on_hopper_and_none_elsewhere():
    assert {
        each.kernel.config for each in on_cute(built_in_launches(90).values())
    } == EVERY_CONFIG | EVERY_BACKWARD_CONFIG
    assert not on_cute(built_in_launches(100).values())


@pytest.mark.parametrize(
    ("spills", "waits", "fault"),
    [
        (0, 5, None),
        (8, 5, "it spills 8 bytes"),
        (0, 32, "ptxas serialised its wgmma: it waits 32 times for 32 of them"),
    ],
)
def test_the_compile_check_allows_it_no_spill_and_no_serialised_wgmma(spills, waits, fault):
    assert scheduling_fault(Resources(128, spills, 0, {"HGMMA": 32}, {}), waits) == fault


@contextmanager
def in_a_new_process():
    kernels.launcher.cache_clear()
    yield
    kernels.launcher.cache_clear()


def test_a_kernel_is_compiled_once_and_then_loaded_from_the_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("MAMBATILE_CACHE_DIR", str(tmp_path))
    kernel = CuteKernel("hopper_walk", "mambatile.ssd.cute.kernel", Config("bfloat16", 64, 1, False), tuple)
    with in_a_new_process():
        assert callable(kernels.launcher(kernel))
    assert [path.suffix for path in (tmp_path / "cute").iterdir()] == [".o"]
    monkeypatch.setattr(kernels, "_compile", lambda *_: pytest.fail("It was compiled again."))
    with in_a_new_process():
        assert callable(kernels.launcher(kernel))
    monkeypatch.setattr(kernels, "builds", lambda: {toolchain.DSL: "another"})
    with in_a_new_process(), pytest.raises(pytest.fail.Exception, match="compiled again"):
        kernels.launcher(kernel)


def test_after_a_kernel_failed_to_load_the_next_one_raises_and_is_not_tried(monkeypatch):
    calls = []

    def failing():
        calls.append(1)
        raise RuntimeError("out of memory.")

    monkeypatch.setattr(kernels, "launcher", lambda kernel: failing)
    monkeypatch.setattr(kernels, "_failures", [])
    for message in ("^out of memory", r"after one has failed: out of memory\. Restart the process"):
        with pytest.raises(RuntimeError, match=message):
            kernels.start(CuteKernel("a", "b", 0, tuple), 0, ())
    assert len(calls) == 1
