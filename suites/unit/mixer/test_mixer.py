"""`mamba_split_conv1d_scan_combined`, against a float64 composition and mamba_ssm's own."""

import inspect
import math
from unittest import mock

import pytest
import torch
from layers import TOLERANCE, assert_near, exact_convolution, exact_mixer
from serving import PLACES, on

from mambatile import mamba_split_conv1d_scan_combined as mixer
from mambatile.integrations.patching import OURS, mixer_on
from mambatile_reference import layer as reference
from mambatile_reference.peers import MAMBA_SSM, mamba, mamba_serving, triton_interpreter
from mambatile_suites import testing

HEADS, HEADDIM, DSTATE, LENGTH = 4, 8, 16, 21
VARIANTS = ["", "norm first groups project", "norm groups mlp packed project bias init", "mlp wideD linear limit init"]


def inputs_of(variant, device="cpu", length=LENGTH, width=4):
    has, generator = set(variant.split()).__contains__, torch.Generator().manual_seed(0)

    def normal(*sizes):
        return torch.randn(sizes, generator=generator).to(device)

    groups, mlp, dim = 2 if has("groups") else 1, 6 * has("mlp"), HEADS * HEADDIM
    convolved = dim + 2 * groups * DSTATE
    inputs = {
        "zxbcdt": normal(2, length, 2 * mlp + dim + convolved + HEADS),
        "conv1d_weight": normal(convolved, width) / 2,
        "conv1d_bias": None if has("linear") else normal(convolved),
        "dt_bias": normal(HEADS) - 2,
        "A": -normal(HEADS).abs(),
        "chunk_size": 32,
        "ngroups": groups,
    }
    inputs |= {"D": normal(HEADS, HEADDIM)} if has("wideD") else {"D": normal(HEADS), "headdim": HEADDIM}
    owners = [[0] * 9 + [1] + [2] * 2 + [3] * 9, [0] * 2 + [1] * 19]
    extras = {
        "norm": {"rmsnorm_weight": normal(dim), "rmsnorm_eps": 0.05},
        "first": {"norm_before_gate": False},
        "project": {"outproj_weight": normal(10, mlp + dim)},
        "bias": {"outproj_bias": normal(10)},
        "init": {"initial_states": normal(2, HEADS, HEADDIM, DSTATE)},
        "packed": {"seq_idx": torch.tensor(owners, dtype=torch.int32, device=device)[:, :length]},
        "linear": {"activation": None},
        "limit": {"dt_limit": (0.05, 0.3)},
    }
    return inputs | {name: value for word, extra in extras.items() if has(word) for name, value in extra.items()}


def with_gradients(function, inputs):
    floats = [value for value in inputs.values() if torch.is_tensor(value) and value.is_floating_point()]
    leaves = [value.requires_grad_() for value in floats]
    results, generator = function(**inputs, return_final_states=True), torch.Generator().manual_seed(1)
    seeds = [torch.randn(each.shape, generator=generator).to(each) for each in results]
    return *results, *torch.autograd.grad(results, leaves, seeds)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_values_and_gradients_are_those_of_the_float64_composition(variant, place):
    with on(place) as device:
        inputs = inputs_of(variant, device)
        actual = with_gradients(mixer, inputs)
    for ours, exact in zip(actual, with_gradients(exact_mixer, inputs), strict=True):
        assert_near(ours, exact, TOLERANCE[place])


@pytest.mark.skipif(
    bool(MAMBA_SSM.absence()) or not triton_interpreter.is_needed(), reason="needs mamba_ssm, interpreted"
)
@pytest.mark.parametrize("variant", VARIANTS[2:])
def test_the_signature_and_the_values_are_mamba_ssms(variant):
    """Its reference function needs two CUDA extensions. The function itself needs one, for the convolution alone."""
    theirs = mamba_serving.original("ssd_combined", "mamba_split_conv1d_scan_combined")
    defaults = [
        [(each.name, each.default) for each in inspect.signature(f).parameters.values()] for f in (mixer, theirs)
    ]
    assert defaults[0] == [*defaults[1], ("state_dtype", None)]

    def convolution(x, weight, bias, seq_idx, _initial, _final, activation):
        return exact_convolution(x.mT, weight, bias, seq_idx, activation).float().mT

    inputs = inputs_of(variant) | {"return_final_states": True}
    swiglu = theirs.__globals__["_swiglu_fwd"].__globals__["_swiglu_fwd_kernel"]
    with (
        mamba.untuned(),
        mock.patch.dict(theirs.__globals__, causal_conv1d_fwd_function=convolution),
        mock.patch.object(swiglu, "configs", swiglu.configs[:1]),
    ):
        expected = theirs(**inputs)
    for ours, other in zip(mixer(**inputs), expected, strict=True):
        assert_near(ours, other, TOLERANCE["torch"])


@pytest.mark.parametrize("place", ["torch", PLACES[-1]])
@pytest.mark.parametrize("variant", ["", "packed"])
def test_the_scan_gets_slices_of_one_tensor_with_the_channels_innermost(variant, place):
    scan = mock.Mock(wraps=OURS.scan)
    with on(place) as device:
        mixer_on(OURS._replace(scan=scan))(**inputs_of(variant, device))
    x, _, _, B, C = scan.call_args.args
    assert {each.stride()[1::2] for each in (x, B, C)} == {(HEADS * HEADDIM + 2 * DSTATE, 1)}
    assert len({each.untyped_storage().data_ptr() for each in (x, B, C)}) == 1


@pytest.mark.parametrize("variant", VARIANTS[1:3])
def test_autocast_reaches_the_projection_alone(variant):
    inputs = inputs_of(variant)
    bare, narrow = inputs | {"outproj_weight": None, "outproj_bias": None}, inputs["zxbcdt"].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        unprojected, mixed = mixer(**bare), mixer(**inputs | {"zxbcdt": narrow})
    assert torch.equal(unprojected, mixer(**bare))
    assert mixed.dtype == torch.bfloat16
    exact = exact_mixer(**inputs | {"zxbcdt": narrow})[0]
    assert (mixed - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()


@pytest.mark.parametrize("variant", VARIANTS[2:])
def test_an_empty_sequence_keeps_its_state(variant):
    inputs = inputs_of(variant, length=0)
    out, states = mixer(**inputs, return_final_states=True)
    assert out.shape[:2] == (2, 0)
    assert torch.equal(states, inputs["initial_states"])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("variant", VARIANTS[2:])
def test_it_compiles_as_one_graph_with_its_backward_pass(variant, place):
    with on(place) as device:
        inputs, compiled = inputs_of(variant, device), torch.compile(mixer, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(mixer, inputs))


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize("variant", ["", "norm", "project mlp", "norm packed project"])
def test_it_keeps_no_more_than_the_scans_output_besides_its_inputs(variant, place):
    saved = []
    with on(place) as device, torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        inputs = inputs_of(variant, device)
        inputs["zxbcdt"].requires_grad_()
        mixer(**inputs).add_(1)  # its result is no view
    kept = [each.untyped_storage().nbytes() for each in saved if not any(each is one for one in inputs.values())]
    assert kept == [2 * LENGTH * HEADS * HEADDIM * 4] * bool(variant)


@pytest.mark.parametrize("place", PLACES)
def test_gradients_under_autocast_and_from_the_states_alone(place):
    with on(place) as device:
        inputs = inputs_of(VARIANTS[2], device)
        leaves = [inputs[name].requires_grad_() for name in ("zxbcdt", "outproj_weight", "outproj_bias")]
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            out, states = mixer(**inputs, return_final_states=True, state_dtype=torch.float16)
        found = [
            *torch.autograd.grad(out.sum(), leaves, retain_graph=True),
            *torch.autograd.grad(states.sum(), leaves[0]),
        ]
    assert (out.dtype, states.dtype) == (torch.bfloat16, torch.float16)
    out, states = exact_mixer(**inputs)
    exact = [*torch.autograd.grad(out.sum(), leaves, retain_graph=True), *torch.autograd.grad(states.sum(), leaves[0])]
    for ours, other in zip(found, exact, strict=True):
        assert_near(ours, other, 2 * torch.finfo(torch.bfloat16).eps)


def test_the_float64_reference_is_that_composition_also_row_by_row(monkeypatch):
    monkeypatch.setattr(reference, "LARGE", 0)
    inputs = inputs_of(VARIANTS[2])
    torch.testing.assert_close(with_gradients(reference.layer, inputs), with_gradients(exact_mixer, inputs))


@pytest.mark.parametrize(
    ("changes", "case"),
    [
        ({"seq_idx": None}, "layer-b1-l70-h2-n16-bf16-norm-packed"),
        ({"norm_before_gate": True}, "layer-b1-l70-h2-n16-bf16-norm"),
        ({"rmsnorm_eps": 0.2}, "layer-b1-l70-h2-n16-bf16-norm-bigeps"),
        ({"dt_limit": (0.0, math.inf)}, "layergrad-b1-l70-h2-n16-bf16-norm-limit"),
    ],
)
def test_the_check_catches_a_planted_fault(changes, case):
    testing.assert_equivalent(mixer, case)
    with pytest.raises(AssertionError, match=r"is wrong|relative L2"):
        testing.assert_equivalent(lambda **inputs: mixer(**inputs | changes), case)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"zxbcdt": torch.ones(2, 100)}, ValueError, r"zxbcdt has shape \(2, 100\)"),
        ({"zxbcdt": torch.ones(2, 3, 100).double()}, TypeError, "zxbcdt has dtype torch.float64"),
        ({"zxbcdt": torch.ones(2, 3, 98)}, ValueError, "zxbcdt has 98 channels; it must have 100"),
        ({"zxbcdt": torch.ones(2, 3, 101)}, ValueError, "zxbcdt has 101 channels"),
        ({"conv1d_weight": torch.ones(64, 1, 4)}, ValueError, r"it must be \(channels, width\)"),
        ({"conv1d_weight": torch.ones(63, 4)}, ValueError, r"conv1d_weight has shape \(63, 4\).*dim=32"),
        ({"conv1d_bias": torch.ones(1)}, ValueError, r"conv1d_bias has shape \(1,\); it must be \(channels=64\)"),
        ({"D": None}, TypeError, "D is NoneType"),
        ({"D": torch.ones(4, 16)}, ValueError, r"headdim is 8, but D has shape \(4, 16\)"),
        ({"headdim": None}, ValueError, "headdim is None"),
        ({"ngroups": 3}, ValueError, "ngroups is 3; it must be a divisor of D's 4 heads"),
        ({"A": torch.ones(3)}, ValueError, r"A has shape \(3,\)"),
        ({"state_dtype": torch.int32}, TypeError, "state_dtype is torch.int32"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"seq_idx": torch.zeros(1, 21).int()}, ValueError, r"seq_idx has shape \(1, 21\)"),
        ({"rmsnorm_weight": torch.ones(8)}, ValueError, r"rmsnorm_weight has shape \(8,\); it must be \(dim=32\)"),
        ({"rmsnorm_weight": torch.ones(32), "rmsnorm_eps": None}, ValueError, "rmsnorm_eps is None"),
        ({"outproj_weight": torch.ones(32, 5)}, ValueError, r"outproj_weight has shape \(32, 5\)"),
        ({"outproj_weight": torch.ones(5, 32).half()}, TypeError, "outproj_weight has dtype torch.float16"),
        ({"outproj_bias": torch.ones(5)}, ValueError, "outproj_weight is None, but outproj_bias needs it"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        mixer(**inputs_of("") | changes)
