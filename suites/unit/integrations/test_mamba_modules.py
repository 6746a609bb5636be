"""mamba_ssm's own modules, patched. Unpatched they need CUDA extensions, so float64 is the judge."""

import copy
import importlib
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from layers import TOLERANCE, assert_near, counting, exact_mixer
from serving import PLACES, on
from torch.nn.functional import linear

import mambatile
from mambatile_reference.peers import MAMBA_SSM, mamba
from mambatile_reference.peers.loading import bare_packages

pytestmark = pytest.mark.skipif(bool(MAMBA_SSM.absence()), reason="mamba_ssm is not installed")
pytest.importorskip("huggingface_hub")

VARIANTS = {
    "usual": {"ngroups": 2},
    "unusual": {"d_ssm": 16, "rmsnorm": False, "conv_bias": False, "bias": True},
    "part by part": {"use_mem_eff_path": False, "D_has_hdim": True, "norm_before_gate": True, "dt_limit": (0.02, 0.1)},
}


def build(variant, device="cpu"):
    mamba.import_kernels()
    with bare_packages("mamba_ssm"):
        Mamba2 = importlib.import_module("mamba_ssm.modules.mamba2").Mamba2
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_state": 16, "headdim": 8, "chunk_size": 32, "layer_idx": 0}
    layer = Mamba2(**sizes, dt_min=0.05, dt_max=0.5, A_init_range=(0.1, 1), **VARIANTS[variant])
    return layer.to(device), (2 * torch.randn(2, 12, 16)).to(device)


def exact(layer, hidden, seq_idx=None):
    bias, norm = layer.in_proj.bias, getattr(layer, "norm", None)
    return exact_mixer(
        linear(hidden.double(), layer.in_proj.weight.double(), None if bias is None else bias.double()),
        layer.conv1d.weight[:, 0],
        layer.conv1d.bias,
        layer.dt_bias,
        -layer.A_log.double().exp(),
        layer.D.view(layer.nheads, -1),
        **{name: getattr(layer, name) for name in ("headdim", "ngroups", "dt_limit", "norm_before_gate")},
        seq_idx=seq_idx,
        rmsnorm_weight=norm and norm.weight,
        rmsnorm_eps=norm and norm.eps,
        outproj_weight=layer.out_proj.weight,
        outproj_bias=layer.out_proj.bias,
    )[0]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_training_on_packed_rows_gets_the_float64_gradients(variant, place):
    with on(place) as device:
        (layer, hidden), calls = build(variant, device), Counter()
        seq_idx = (torch.arange(12, device=device) // torch.tensor([[5], [12]], device=device)).int()

        def with_gradients(out):
            return out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))

        with mambatile.patch_mamba_ssm(layer, counting(calls)):
            actual = with_gradients(layer(hidden, seq_idx=seq_idx))
    for ours, expected in zip(actual, with_gradients(exact(layer, hidden, seq_idx)), strict=True):
        assert_near(ours, expected, TOLERANCE[place])
    assert calls == Counter(conv=1, scan=1, norm=int(layer.rmsnorm))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("variant", ["usual", "unusual"])
@torch.no_grad()
def test_prefill_and_then_steps_give_the_whole_sequences_output(variant, place):
    with on(place) as device:
        (layer, hidden), calls, outputs = build(variant, device), Counter(), []
        cache = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
        with mambatile.patch_mamba_ssm(torch.nn.ModuleList([layer]), counting(calls)):
            for piece in hidden.split([9, 1, 1, 1], 1):
                outputs.append(layer(piece, inference_params=cache))
                cache.seqlen_offset += piece.shape[1]
    assert_near(torch.cat(outputs, 1), exact(layer, hidden), TOLERANCE[place])
    assert calls == Counter(conv=1, conv_update=3, scan=1, step=3, norm=4 * layer.rmsnorm)


@pytest.mark.parametrize("seqlen", [None, 12])
@torch.no_grad()
def test_cu_seqlens_alone_keeps_sequences_apart_and_a_wrong_one_is_refused(seqlen):
    layer, hidden = build("usual")
    row, seq_idx = hidden[0] if seqlen else hidden[:1], (torch.arange(12) >= 5).int()[None]
    with mambatile.patch_mamba_ssm(layer):
        actual = layer(row, seqlen, cu_seqlens=torch.tensor([0, 5, 12]))
        with pytest.raises(ValueError, match="must rise from 0 to at most x's length, 12"):
            layer(row, seqlen, cu_seqlens=torch.tensor([0, 7, 5]))
    assert_near(actual.view(1, 12, 16), exact(layer, hidden[:1], seq_idx), TOLERANCE[PLACES[0]])


def test_a_patch_holds_for_one_module_and_undoing_it_leaves_no_trace():
    layer, _ = build("usual")
    other, before = copy.deepcopy(layer), [dict(vars(module)) for module in layer.modules()]
    with mambatile.patch_mamba_ssm(layer):
        assert other.step.__func__ is type(layer).step is not layer.step.__func__
        with pytest.raises(ValueError, match="Mamba2 has had its forward replaced already"):
            mambatile.patch_mamba_ssm(layer)
    assert [vars(module) for module in layer.modules()] == before


def test_a_model_with_no_such_module_is_refused():
    with pytest.raises(ValueError, match="model is a Linear, and none of its layers"):
        mambatile.patch_mamba_ssm(torch.nn.Linear(2, 2))
