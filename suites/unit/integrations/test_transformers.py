"""Real Transformers models with random weights, patched, against their own PyTorch path."""

import copy
import inspect
import os
import re
from collections import Counter
from functools import partial

import pytest
import torch
from layers import TOLERANCE, assert_near, counting
from serving import GPU, PLACES, on

import mambatile
from mambatile.integrations.transformers import OURS
from mambatile_suites import throughput
from mambatile_suites.operators.scan.case import Case

os.environ["HF_HUB_OFFLINE"] = "1"
transformers = pytest.importorskip("transformers", minversion="5.17")

COMMON = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": None}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 48}
BAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 32}
FALCON = {**ATTENTION, **BAMBA, "mamba_d_ssm": 64}
SETTINGS = {  # causal-conv1d, which a model takes on a GPU, needs its projection to be a multiple of 8 wide
    "mamba2": {"expand": 4, "num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 32},
    "nemotron_h": {
        **ATTENTION,
        "layers_block_type": ["mamba", "attention", "mamba"],
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
    },
    "bamba": {**ATTENTION, **BAMBA, "attn_layer_indices": [1]},
    "granitemoehybrid": {**ATTENTION, **BAMBA, "layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "zamba2": {
        **ATTENTION,
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_ngroups": 2,
        "mamba_d_state": 16,
        "chunk_size": 32,
    },
    "falcon_h1": {**FALCON, "mamba_rms_norm": True, "mamba_norm_before_gate": True},
    "falcon_h1 with no norm": {**FALCON, "mamba_rms_norm": False},
}
MAIN = ["mamba2", "nemotron_h"]
RUNS = [(family, place) for family in SETTINGS for place in (["torch", "interpreter"] if family in MAIN else ["torch"])]
RUNS += [pytest.param(family, "gpu", marks=GPU.marks) for family in MAIN]


def build(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.split()[0], **COMMON, **SETTINGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # as initialised, the state would hardly reach the logits, and each norm's weight is 1
        for name, parameter in model.named_parameters():
            centre = {"A_log": -2.0, "dt_bias": -1.0}.get(name.rpartition(".")[2], float("norm" in name))
            parameter.normal_(centre, parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.3)
    return model


def padded_batch(device, length=70):
    tokens = torch.randint(1, 96, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) >= torch.tensor([0, 5, length - 3])[:, None]
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


@pytest.mark.parametrize(("family", "place"), RUNS)
@torch.no_grad()
def test_logits_and_cached_generation_match_the_models_own_path_on_a_padded_batch(family, place):
    model, calls = build(family), Counter()
    with on(place) as device:
        model, batch = model.to(device), padded_batch(device)
        if family == "falcon_h1":  # in Transformers 5.17 its own norm breaks a decode step of several rows
            batch = {name: rows[1:2] for name, rows in batch.items()}

        def run():
            options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
            generated = model.generate(**batch, **options)
            logits = model(**batch, use_cache=False).logits[batch["attention_mask"].bool()]
            return logits, torch.stack(generated.logits), generated.sequences

        expected = run()
        with mambatile.patch_transformers(model, counting(calls)):
            actual = run()
    assert_near(actual[0], expected[0], TOLERANCE[place])
    assert_near(actual[1], expected[1], TOLERANCE[place])
    assert torch.equal(actual[2], expected[2])
    layers = sum(hasattr(module, "A_log") for module in model.modules())
    assert calls == Counter(
        conv=2 * layers,
        conv_update=3 * layers,
        scan=2 * layers,
        step=3 * layers,
        norm=0 if "no norm" in family else 5 * layers,
    )


@torch.no_grad()
def test_these_models_show_a_step_that_forgets_to_write_its_state():
    model, batch = build("mamba2"), padded_batch("cpu")
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**batch, **options).logits[2]
    forgetful = OURS._replace(step=lambda state, *args, **kwargs: OURS.step(state.clone(), *args, **kwargs))
    with mambatile.patch_transformers(model, forgetful):
        actual = model.generate(**batch, **options).logits[2]
    assert (actual - expected).abs().max() > 10 * max(TOLERANCE.values()) * expected.abs().max()


def loss_and_gradients(model, batch):
    model.zero_grad()
    labels = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
    loss = model(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    return [loss, *(each.grad for each in model.parameters() if each.grad is not None)]


def assert_trains_alike(model, batch, tolerance):
    """Returns how often the patched model took the shortcut, and called the scan and the norm."""
    expected, calls = loss_and_gradients(model, batch), Counter()
    operators = counting(calls)

    def scan(*args, **kwargs):
        calls["shortcut"] += inspect.currentframe().f_back.f_globals["__name__"] == "mambatile.mixer.composed"
        return operators.scan(*args, **kwargs)

    with mambatile.patch_transformers(model, operators._replace(scan=scan)):
        actual = loss_and_gradients(model, batch)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, 2 * tolerance)
    return calls


def whole_rows(device, length=40):
    return {"input_ids": padded_batch(device, length)["input_ids"][:2].clamp(min=1)}


@pytest.mark.parametrize(("family", "place"), RUNS)
def test_training_gets_the_models_own_loss_and_gradients(family, place):
    model = build(family).train()
    with on(place) as device:
        calls = assert_trains_alike(model.to(device), whole_rows(device), TOLERANCE[place])
    layers = [module for module in model.modules() if hasattr(module, "A_log")]
    assert calls["scan"] == len(layers)
    # The shortcut is told to gate first, and to normalise each group. Some families' norms do otherwise.
    grouped = "no norm" in family or hasattr(layers[0].norm, "group_size")
    assert calls["shortcut"] == len(layers) * grouped


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_takes_the_shortcut_twice(reentrant, place):
    model = build("mamba2", n_groups=1).train()
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # renamed by 5.27
    enable({"use_reentrant": reentrant})
    with on(place) as device:
        calls = assert_trains_alike(model.to(device), whole_rows(device, 12), TOLERANCE[place])
    assert calls == Counter(shortcut=4, conv=4, scan=4, norm=4)


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("what", ["padding", "adapter", "hook", "activation"])
def test_what_the_shortcut_would_miss_trains_part_by_part(what):
    model = build("mamba2", n_groups=1, hidden_act="gelu" if what == "activation" else "silu").train()
    for layer in model.backbone.layers:
        if what == "adapter":
            layer.mixer.out_proj.__class__ = Adapted
        if what == "hook":
            layer.mixer.out_proj.register_forward_hook(lambda _, __, out: 2 * out)
    batch = padded_batch("cpu", 12) if what == "padding" else whole_rows("cpu", 12)
    assert assert_trains_alike(model, batch, TOLERANCE["torch"]) == Counter(
        conv=2 * (what != "activation"), scan=2, norm=2
    )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("batch_of", [whole_rows, padded_batch])
def test_under_autocast_the_gradients_are_about_as_near_to_float32s_as_the_models_own(batch_of, place):
    def errors(model):
        """Of each parameter, averaged over the batches: one token's rounding can triple those of a single batch."""
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
        found = [
            zip(loss_and_gradients(model, each), right, strict=True) for each, right in zip(batches, exact, strict=True)
        ]
        return torch.tensor([[relative(*pair) for pair in pairs] for pairs in found]).mean(0)

    def relative(gradient, right):
        return ((gradient - right).norm() / right.norm()).item()

    with on(place) as device:
        model, batch = build("mamba2", n_groups=1).train().to(device), batch_of(device, 24)
        tokens = batch["input_ids"]
        batches = [
            batch | {"input_ids": tokens.where(tokens == 0, (tokens + shift) % 95 + 1)} for shift in range(-1, 3)
        ]
        exact = [loss_and_gradients(model, each) for each in batches]
        own = errors(copy.deepcopy(model))
        with mambatile.patch_transformers(model):
            ours = errors(model)

    assert ours.mean() < 1.5 * own.mean()
    assert ours.max() < 3 * own.max()


@pytest.mark.parametrize("training", [True, False])
@torch.no_grad()
def test_a_packed_row_gives_what_its_sequences_give_alone(training):
    layer, hidden = build("mamba2", n_groups=1).backbone.layers[0].mixer.train(training), torch.randn(2, 6, 32)
    expected = layer(hidden).flatten(0, 1)[None]
    with mambatile.patch_transformers(layer):
        actual = layer(hidden.flatten(0, 1)[None], seq_idx=torch.arange(12)[None].int() // 6)
    assert_near(actual, expected, TOLERANCE["torch"])


@torch.no_grad()
def test_a_patch_holds_for_one_model_and_undoing_it_leaves_no_trace():
    model, tokens, calls = build("mamba2"), padded_batch("cpu", 8)["input_ids"], Counter()
    other, before = copy.deepcopy(model), [dict(vars(module)) for module in model.modules()]
    patch = mambatile.patch_transformers(model, counting(calls))
    other(tokens)
    assert not calls
    with pytest.raises(ValueError, match="replaced already"):
        mambatile.patch_transformers(model)
    model(tokens)
    patch.undo()
    patch.undo()
    assert torch.equal(model(tokens).logits, other(tokens).logits)
    assert calls == Counter(conv=2, scan=2, norm=2)
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize("hook_first", [True, False])
@torch.no_grad()
def test_a_device_maps_hooks_keep_running(hook_first):
    model, tokens, calls = build("mamba2"), padded_batch("cpu", 8)["input_ids"], Counter()
    layer = model.backbone.layers[0].mixer

    def hook():  # as accelerate's add_hook_to_module does it
        layer._old_forward = layer.forward
        layer.forward = lambda *args, **kwargs: calls.update(["hook"]) or layer._old_forward(*args, **kwargs)

    if hook_first:
        hook()
    with mambatile.patch_transformers(model, counting(calls)):
        if not hook_first:
            hook()
        model(tokens)
    model(tokens)
    assert calls == Counter(conv=2, scan=2, norm=2, hook=2)


def test_a_model_with_no_mamba_2_layer_is_refused():
    with pytest.raises(ValueError, match="model is a Linear, and none of its layers"):
        mambatile.patch_transformers(torch.nn.Linear(2, 2))


def test_the_throughput_table_times_both_sides_on_every_row():
    case, calls = Case.parse("b2-l24-h4-p8-n8-c32-bf16"), {"mambatile": Counter(), "mamba_ssm": Counter()}
    model = throughput.build(case, layers=1, vocabulary=64, device=torch.device("cpu"))
    sides = {name: partial(mambatile.patch_transformers, model, counting(each)) for name, each in calls.items()}
    rows = list(throughput.measure(model, sides, case, batches=(3,)))
    assert [row.tokens for row in rows] == [48, 3, 3]
    assert {len(row.seconds[name]) for row in rows for name in sides} == {9}
    assert calls["mambatile"]["step"] == calls["mamba_ssm"]["step"] >= 18
    row = throughput.Row("Prefill", 6000, {"mambatile": [2.0], "mamba_ssm": [3.0]})
    assert str(row) == "| Prefill | 3,000 | 2,000 | 1.50x |"


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_a_compiled_layer_holds_our_operators(training):
    layer, hidden, graphs = build("mamba2", n_groups=1).backbone.layers[0].train(training), torch.randn(2, 9, 32), []
    expected = layer(hidden)
    with mambatile.patch_transformers(layer):
        actual = torch.compile(layer, backend=lambda graph, _: graphs.append(graph.code) or graph)(hidden)
    assert_near(actual, expected, TOLERANCE["torch"])
    assert len(graphs) == 1
    parts = ["causal_conv1d_fn", "mamba_chunk_scan_combined", "rmsnorm_fn"]
    assert re.findall(r"ops\.mambatile\.(\w+)", graphs[0]) == (
        ["mamba_split_conv1d_scan_combined"] if training else parts
    )
