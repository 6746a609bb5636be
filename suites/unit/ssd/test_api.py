"""The public function: its arguments, its results and the choice of backend."""

import inspect
import subprocess
import sys
import threading

import pytest
import torch

import mambatile
from mambatile import mamba_chunk_scan_combined as forward
from mambatile.runtime.backends import BackendUnavailableError
from mambatile_reference.peers import MAMBA_SSM, mamba
from mambatile_reference.scan import scan
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.inputs import make_inputs


def inputs_of(name="b2-l70-h4-g2-p8-n6-bf16-slow-D-z-bias-init"):
    return make_inputs(Case.parse(name), "cpu")


def scanned(inputs):
    return scan(**{name: value for name, value in inputs.items() if name != "return_final_states"})


@pytest.mark.skipif(bool(MAMBA_SSM.absence()), reason="mamba_ssm is not installed")
def test_the_signature_is_mamba_ssms():
    def outline(function):
        return [(each.name, each.default, each.kind) for each in inspect.signature(function).parameters.values()]

    assert outline(forward) == outline(mamba._module("ssd_combined").mamba_chunk_scan_combined)


@pytest.mark.parametrize("name", ["x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states"])
@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda tensor: tensor[None, None], ValueError, "has shape"),
        (lambda tensor: tensor.long(), TypeError, "has dtype torch.int64"),
        (lambda tensor: tensor.double(), TypeError, "has dtype torch.float64"),
        (lambda tensor: tensor.tolist(), TypeError, "is list"),
    ],
)
def test_an_error_names_the_argument(name, spoil, error, words):
    inputs = inputs_of()
    with pytest.raises(error, match=f"^{name} {words}"):
        forward(**inputs | {name: spoil(inputs[name])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": torch.ones(4, device="meta")}, "A is on meta, but x is on cpu"),
        ({"B": torch.ones(2, 70, 3, 6).bfloat16()}, "B has 3 groups, which does not divide x's 4 heads"),
        ({"C": torch.ones(2, 70, 2, 6).double()}, "C has dtype torch.float64; it must be torch.bfloat16"),
        ({"dt": torch.ones(2, 69, 4)}, r"dt has shape \(2, 69, 4\); it must be \(batch=2, length=70, heads=4\)"),
        ({"seq_idx": torch.zeros(2, 70)}, "seq_idx has dtype torch.float32"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"dt_limit": (1, 0)}, r"dt_limit is \(1, 0\)"),
        ({"dt_limit": (0, float("nan"))}, "dt_limit is"),
        ({"return_varlen_states": True}, "cu_seqlens is None"),
        ({"return_varlen_states": True, "cu_seqlens": torch.tensor([0, 70])}, "x has batch 2"),
    ],
)
def test_inconsistent_arguments_are_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        forward(**inputs_of() | change)


def test_each_packed_sequence_ends_in_the_state_that_it_reaches_alone():
    inputs, edges = inputs_of("b1-l200-h2-p4-n4-fp32-slow"), [0, 1, 64, 64, 130, 200]
    ends = torch.tensor(edges)
    labels = torch.arange(5).repeat_interleave(ends.diff())[None]
    out, final, states = forward(**inputs, seq_idx=labels, cu_seqlens=ends, return_varlen_states=True)
    for index in range(5):
        part = slice(edges[index], edges[index + 1])
        y, state = scanned(inputs | {name: inputs[name][:, part] for name in ("x", "dt", "B", "C")})
        torch.testing.assert_close(out[:, part], y.float())
        torch.testing.assert_close(states[index], state[0].float())
    torch.testing.assert_close(final[0], states[-1])


def test_gradients_are_the_scans():
    inputs = inputs_of("b2-l150-h4-g2-p3-n5-fp32-slow-Dp-z-bias-softplus-init-packed")
    leaves = [
        value.requires_grad_() for value in inputs.values() if torch.is_tensor(value) and value.is_floating_point()
    ]
    ours, exact = (
        torch.autograd.grad(sum(each.double().sin().sum() for each in result), leaves)
        for result in (forward(**inputs), scanned(inputs))
    )
    assert len(ours) == 9
    for got, wanted in zip(ours, exact, strict=True):
        assert (got - wanted).norm() < 1e-4 * wanted.norm()


def test_autocast_does_not_change_the_result():
    inputs = inputs_of("b1-l70-h2-p8-n6-fp32-slow")
    with torch.autocast("cpu", torch.bfloat16):
        inside = forward(**inputs)
    torch.testing.assert_close(inside, forward(**inputs), rtol=0, atol=0)


def test_no_tokens_leave_the_initial_state():
    inputs = inputs_of()
    out, final = forward(**inputs | {name: inputs[name][:, :0] for name in ("x", "dt", "B", "C", "z")})
    assert out.shape == (2, 0, 4, 8)
    assert torch.equal(final, inputs["initial_states"])
    assert final.data_ptr() != inputs["initial_states"].data_ptr()


@pytest.mark.parametrize("name", ["cutile", "three-kernel", "fused"])
def test_a_named_backend_never_falls_back(name):
    with mambatile.backend(name), pytest.raises(BackendUnavailableError, match="x is on cpu"):
        forward(**inputs_of())


def test_the_context_outranks_the_variable_and_stays_on_its_thread(monkeypatch):
    monkeypatch.setenv("MAMBATILE_BACKEND", "cutile")
    outcomes = []

    def attempt():
        try:
            outcomes.append(len(forward(**inputs_of())))
        except BackendUnavailableError:
            outcomes.append("refused")

    with mambatile.backend("torch"):
        attempt()
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
    attempt()
    assert outcomes == [2, "refused", "refused"]


def test_an_unknown_backend_is_refused_with_the_known_ones(monkeypatch):
    with pytest.raises(ValueError, match=r"backend is 'cuda'.*three-kernel"), mambatile.backend("cuda"):
        pass
    monkeypatch.setenv("MAMBATILE_BACKEND", "triton")
    with pytest.raises(ValueError, match="MAMBATILE_BACKEND is 'triton'"):
        forward(**inputs_of())


def test_a_call_on_a_cpu_imports_no_peer_no_test_tool_and_no_cutile():
    script = (
        f"import sys; sys.path[:] = {sys.path!r}; import torch, mambatile; x = torch.ones(1, 1, 1, 1);"
        "mambatile.mamba_chunk_scan_combined(x, x[0], x.flatten(), x, x, 64); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "mambatile.ssd.torch_backend" in loaded
    assert not loaded & {"cuda.tile", "triton", "mamba_ssm", "tilegym", "pytest", "hypothesis", "mambatile_reference"}


def test_B_in_a_wider_dtype_than_x_keeps_its_range():
    inputs = inputs_of("b1-l8-h1-p2-n2-fp16-slow")
    inputs |= {"B": inputs["B"].float() * 2.0**20, "C": inputs["C"].float() * 2.0**-20}
    out, _ = forward(**inputs)
    torch.testing.assert_close(out, scanned(inputs)[0].half())
