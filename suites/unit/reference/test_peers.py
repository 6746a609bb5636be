"""The adapters, against the real peers' private parts."""

import inspect
import json
from unittest import mock

import pytest
import torch

from mambatile.runtime.cutile_internals import kernel_function
from mambatile.runtime.launch import Launch
from mambatile.runtime.poison import PoisonedMemory
from mambatile_reference.peers import MAMBA_SSM, TILEGYM, mamba, tilegym
from mambatile_suites.core import registry
from mambatile_suites.core.device import default_device
from mambatile_suites.core.implementation import recognise
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.expectation import Expectation
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.implementations import TILEGYM_GRADIENT_SUPPORTS
from mambatile_suites.operators.scan.inputs import make_inputs, shape_of
from mambatile_suites.operators.scan.known_faults import KNOWN

PUBLISHED = Case.parse("b4-l2048-h8-n128-bf16-D-init")
needs_mamba = pytest.mark.skipif(bool(MAMBA_SSM.absence()), reason="mamba_ssm is not installed")


@pytest.fixture
def gym():
    if TILEGYM.absence():
        pytest.skip("TileGym is not installed")
    return tilegym._kernels()


@needs_mamba
def test_mamba_ssm_runs_in_the_given_configuration_and_gets_its_own_back():
    case = GradCase.parse("grad-b1-l70-h1-p16-n16-c64-fp32-slow-D-z-bias-init")
    inputs, space = registry.load("grad").make_inputs(case, default_device()), mamba.MambaGradientSpace()
    [family] = space.families(shape_of(case), None)
    configuration = json.loads(json.dumps({kernel: candidates[-2] for kernel, candidates in family.items()}))
    with space.configured(configuration) as function, PoisonedMemory():  # its sums need their zeroing hooks
        assert (
            registry.load("grad").expect(inputs).judge(registry.load("grad").call(function, inputs), tf32=True).fault
            is None
        )
    assert mamba.last_configuration(family) == configuration
    counts = [len(tuner.configs) for tuner in mamba._autotuners().values()]
    assert (counts[:5], counts[5:]) == ([7, 9, 6, 9, 11], [4, 9, 6, 9, 8, 8, 6, 9, 6, 7])


@needs_mamba
def test_mamba_ssms_spaces_have_only_the_kernels_that_run():
    [forward], [both] = (
        each().families(shape_of(PUBLISHED), None) for each in (mamba.MambaSpace, mamba.MambaGradientSpace)
    )
    assert (len(forward), len(both)) == (5, 14)  # all but the gate's


def test_tilegyms_whole_space_is_searched(gym):
    [family] = tilegym.TileGymSpace().families(shape_of(PUBLISHED), None)
    assert {kernel: len(candidates) for kernel, candidates in family.items()} == {
        "chunk_cumsum": 2 * 5,  # heads per block, occupancy
        "fwd_pass_state": 3 * 3 * 2 * 2,  # variant, tile, two latencies
        "compute_out": 4 * 2 * 2 * 4,  # tile, occupancy, persistence, latency
    }


def test_tilegym_launches_the_given_candidates_with_their_hints(gym):
    space, inputs = tilegym.TileGymSpace(), make_inputs(PUBLISHED, "meta")
    last = {kernel: candidates[-1] for kernel, candidates in space.families(shape_of(PUBLISHED), None)[0].items()}
    with space.configured(last), mock.patch("cuda.tile.launch") as launch, mock.patch("torch.cuda.current_stream"):
        gym.mamba2_chunk_forward(*(inputs[name] for name in ("x", "A", "B", "C", "D", "dt", "initial_states")), 128)
    launched = [call.args for call in launch.call_args_list]
    assert [kernel._compiler_options.occupancy for _, _, kernel, _ in launched] == [8, 2, 2]
    assert launched[1][1] == (1, 128 // last["fwd_pass_state"]["BLOCK_STATE"], 4 * 8)


@pytest.mark.parametrize(("chunk", "walks"), [(64, 24), (128, 36)])
def test_tilegyms_backward_pass_is_behind_autograd_in_the_given_chunk_and_candidates(gym, chunk, walks):
    space, shape = tilegym.TileGymGradientSpace(), shape_of(PUBLISHED)
    [family] = [each for each in space.families(shape, None) if each["backward"] == [{"chunk": chunk}]]
    assert [len(each) for each in family.values()][4:] == [walks, 3 * 2 * 6 * 3, 2 * 3 * 2 * 2 * 3, 2 * 2 * 2 * 4 * 2]
    inputs = registry.load("grad").make_inputs(GradCase.parse(f"grad-{PUBLISHED.name}"), "meta")
    with (
        space.configured({kernel: candidates[-1] for kernel, candidates in family.items()}) as function,
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(gym, "_num_sms", return_value=132),
        mock.patch("cuda.tile.launch") as launch,
        mock.patch("torch.cuda.current_stream"),
    ):
        found = registry.load("grad").call(function, inputs)
    assert [call.args[2]._compiler_options.occupancy for call in launch.call_args_list] == [8, 2, 2, 8, 2, 2, 2, 4]
    chunks = [
        dict(zip(inspect.signature(kernel_function(kernel)).parameters, values, strict=True))["chunk_size"]
        for _, _, kernel, values in (call.args for call in launch.call_args_list)
    ]
    assert chunks == 3 * [128] + 5 * [chunk]
    assert all(getattr(found, name).shape == inputs[name].shape for name in inputs["requires_grad"])


def test_on_our_interpreter_tilegyms_gradients_are_right_but_for_its_known_fault(gym):
    """With a group for each head it needs no atomic operation, which the interpreter lacks."""
    from mambatile_reference.interpreter.launching import run_launch

    faults = {}
    with (
        tilegym.untuned(),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(multi_processor_count=2)),
        mock.patch("cuda.tile.launch", lambda _, grid, kernel, values: run_launch(Launch(kernel, grid, values))),
        mock.patch("torch.cuda.current_stream"),
    ):
        for case in map(GradCase.parse, ("grad-b1-l32-h4-g4-p16-n16-c16-bf16-D-init", KNOWN[-1].case)):
            inputs = registry.load("grad").make_inputs(case, "cpu")
            faults[case] = (
                registry.load("grad")
                .expect(inputs)
                .judge(registry.load("grad").call(tilegym.forward, inputs), tf32=True)
                .fault
            )
    assert [(fault and recognise(KNOWN, case, fault)) or fault for case, fault in faults.items()] == [None, KNOWN[-1]]


@pytest.mark.parametrize(
    "name", ["b1-l128-h2-n64-bf16", "b1-l128-h8-p80-n64-bf16", "b1-l100-h8-n64-bf16", "b1-l128-h8-n64-bf16-z"]
)
def test_what_tilegym_refuses_is_unsupported(gym, name):
    with pytest.raises(NotImplementedError, match="TileGym"):
        tilegym.TileGymSpace().families(shape_of(Case.parse(name)), None)


@pytest.mark.parametrize("sizes", ["n48", "n144", "p192-n64"])
def test_tilegyms_backward_pass_alone_needs_powers_of_two(gym, sizes):
    case = GradCase.parse(f"grad-b1-l128-h4-{sizes}-bf16")
    assert tilegym.TileGymSpace().families(shape_of(case), None)
    with pytest.raises(NotImplementedError, match="powers of two"):
        tilegym.TileGymGradientSpace().families(shape_of(case), None)
    with mock.patch.object(torch.Tensor, "is_cuda", True), pytest.raises(NotImplementedError, match="powers of two"):
        registry.load("grad").call(tilegym.forward, registry.load("grad").make_inputs(case, "meta"))
    assert tilegym.TileGymGradientSpace().families(shape_of(TILEGYM_GRADIENT_SUPPORTS.fit(case)), None)


@pytest.mark.gpu
def test_tilegym_agrees_with_the_scan_through_the_adapter(gym):
    inputs = make_inputs(Case.parse("b2-l512-h8-n64-bf16-slow"), torch.device("cuda"))
    with tilegym.untuned():
        assert Expectation(inputs).judge(tilegym.forward(**inputs), tf32=True).fault is None
        inputs = registry.load("grad").make_inputs(
            GradCase.parse("grad-b2-l512-h8-n64-bf16-D-init"), torch.device("cuda")
        )
        assert (
            registry.load("grad")
            .expect(inputs)
            .judge(registry.load("grad").call(tilegym.forward, inputs), tf32=True)
            .fault
            is None
        )
