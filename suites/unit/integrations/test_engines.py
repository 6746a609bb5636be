"""Our functions under the engines' names: against the float64 references, and against the engines' own kernels.

The latter needs their wheels, which the stack `engines` has.
"""

import inspect
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from serving import KERNEL_PLACES, inputs_of, on
from torch.utils._pytree import tree_flatten

from mambatile.integrations import sglang, vllm
from mambatile_reference.peers import PEERS, engines, triton_interpreter
from mambatile_reference.peers.engine_calls import CALLS
from mambatile_suites.core import registry, storage

OURS = {"vllm": vllm, "sglang": sglang}
PREFILL = "prefill-r3-l150-h1-p16-n16-fp32-slow-D-z-bias-softplus-indexed-fresh"
DECODE, CONV = "decode-b3-t3-h2-p16-n16-fp32-D-z-bias-softplus", "convdecode-b3-t3-d16-fp32-last-bias-silu"
SINGLE, CONV_SINGLE = (name.replace("-t3", "") for name in (DECODE, CONV))
CONV_PREFILL = "convprefill-r4-l20-d16-fp32-last-bias-silu-indexed"
AS_THE_LAYER_CALLS = [
    *(
        (engine, name)
        for engine in OURS
        for name in (PREFILL, f"{PREFILL}-checkpoints", f"{SINGLE}-padding", f"{DECODE}-blocks-padding-slot0")
    ),
    *((engine, name) for engine in OURS for name in (f"{CONV_PREFILL}-fresh", f"{CONV}-window-padding", CONV_SINGLE)),
    ("vllm", f"{DECODE}-ragged-each-slot0"),
    ("vllm", f"{SINGLE}-moved"),
    ("vllm", f"{CONV}-ragged-window-padding-slot0"),
    ("sglang", f"{DECODE}-tree-buffer-padding"),
]


@pytest.mark.parametrize(("engine", "name"), AS_THE_LAYER_CALLS)
def test_called_as_an_engines_layer_calls_it_the_result_is_right(engine, name):
    operator, inputs = registry.operator_of(registry.parse_case(name)), inputs_of(name)
    prepare, run = CALLS[engine, operator.name]
    result = operator.call(lambda **given: run(OURS[engine], **prepare(**given)), storage.duplicate(inputs))
    assert operator.expect(inputs).judge(result, False).fault is None


@contextmanager
def real(engine):
    if absence := PEERS[engine].absence():
        pytest.skip(absence)
    kernels = getattr(engines, engine)()
    with triton_interpreter.mended(), engines.untuned(kernels):
        yield kernels


def assert_same(engine, function, *arguments, unjudged=lambda tensors, result: None, **keywords):
    """Call both on copies of the same arguments. What they return, and every argument afterwards, must agree."""
    given, sides = dict(enumerate(arguments)) | keywords, []
    with real(engine) as kernels:
        for side in (OURS[engine], kernels):
            own = storage.duplicate(given)
            result = getattr(side, function)(*[own[n] for n in range(len(arguments))], **{n: own[n] for n in keywords})
            unjudged(own, result)
            sides.append((result, storage.tensors_of(own)))
    (ours, form), (theirs, their_form) = map(tree_flatten, sides)
    assert form == their_form
    for mine, other in zip(ours, theirs, strict=True):
        scale = 0 if other is None else float(other.float().nan_to_num().abs().max())
        torch.testing.assert_close(mine, other, rtol=0, atol=4e-3 * scale, equal_nan=True)  # tf32, on a GPU
    return sides[0][0]


@pytest.mark.parametrize("engine", OURS)
def test_each_signature_is_the_engines(engine):
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    with real(engine) as kernels:
        for name in OURS[engine].__all__:
            assert parameters(getattr(OURS[engine], name)) == parameters(getattr(kernels, name))


class Both:
    """Stands in for an engine, and compares each call that its layer makes."""

    def __init__(self, engine, **changes):
        self.engine, self.changes, self.calls = engine, changes, 0

    def __getattr__(self, function):
        def call(*arguments, **keywords):
            self.calls += 1
            return assert_same(self.engine, function, *arguments, **keywords | self.changes)

        return call


def skip_where_it_needs_a_gpu(engine, name, place):
    if (engine, place) == ("vllm", "interpreter") and name.startswith("convprefill"):
        pytest.skip("Triton's interpreter cannot run vLLM's convolution")


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize(("engine", "name"), AS_THE_LAYER_CALLS)
def test_on_the_same_arguments_the_engines_kernel_gives_the_same(engine, name, place):
    skip_where_it_needs_a_gpu(engine, name, place)
    name, both = name.replace("-padding", ""), Both(engine)  # for padding they leave the output to chance
    prepare, run = CALLS[engine, registry.parse_case(name).PREFIX]
    with on(place) as device:
        inputs = inputs_of(name, device)
        out = {} if name.startswith("conv") and (engine == "sglang" or "prefill" in name) else {"out": inputs["x"] * 0}
        run(both, **prepare(**inputs | out))
    assert both.calls == 1


def zero_rows(name, rows):
    def unjudged(tensors, result):
        (result if name is None else tensors[name])[rows] = 0

    return unjudged


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_vllms_step_takes_dt_bias_before_z_and_slot_0_for_padding(place):
    with on(place) as device:
        inputs = inputs_of(f"{SINGLE}-padding-slot0-out", device)
        positional = [inputs[name] for name in ("state", "x", "dt", "A", "B", "C", "D", "dt_bias", "z")]
        table = torch.stack([inputs["state_batch_indices"]] * 2, 1)
        arguments = (*positional, True, table)
        assert_same("vllm", "selective_state_update", *arguments, out=inputs["out"], unjudged=zero_rows("out", 1))


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("engine", OURS)
def test_the_convolutions_step_uses_a_long_slots_first_columns_and_vllms_overwrites_x(engine, place):
    with on(place) as device:
        inputs = inputs_of(f"{CONV_SINGLE}-long", device)
        assert_same(engine, "causal_conv1d_update", **inputs | {"activation": True})


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("engine", OURS)
def test_without_has_initial_state_a_convolution_starts_from_zero_and_padding_keeps_its_slot(engine, place):
    skip_where_it_needs_a_gpu(engine, CONV_PREFILL, place)
    with on(place) as device:
        inputs = inputs_of(f"{CONV_PREFILL}-long", device)
        ends, slots = inputs["cu_seqlens"], inputs["state_indices"]
        slots[1] = 0 if engine == "vllm" else -1
        arguments = [inputs["x"].T, inputs["weight"], inputs["bias"], inputs["states"], ends]
        arguments += [ends.diff().tolist()] * (engine == "sglang")
        padding = zero_rows(None, (slice(None), slice(*ends[1:3].tolist())))
        fresh = [torch.zeros_like(slots, dtype=torch.bool)] * (engine == "vllm")  # its kernel does not compile without
        assert_same(engine, "causal_conv1d_fn", *arguments, slots, *fresh, unjudged=padding)


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("is_tree", [False, True])
def test_sglangs_convolution_keeps_a_window_for_each_draft_and_finds_a_trees_parents(is_tree, place):
    with on(place) as device:
        inputs = inputs_of(CONV.replace("t3", "t6"), device)
        integers = partial(torch.tensor, dtype=torch.int32, device=device)
        inputs["intermediate_conv_window"] = torch.zeros(4, 6, 16, 3, device=device)
        inputs["intermediate_state_indices"] = integers([2, 0, 3])
        if is_tree:  # the root has three children, of which the first has one and the last one
            inputs["retrieve_next_token"] = integers([[1, 4, -1, 5, -1, -1]] * 3)
            inputs["retrieve_next_sibling"] = integers([[-1, 2, 3, -1, -1, -1]] * 3)
            inputs["retrieve_parent_token"] = integers([[0] * 6] * 3)
        assert_same("sglang", "causal_conv1d_update", **inputs)


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize(
    "changes",
    [{"disable_state_update": False}, {"intermediate_states_buffer": None}, {"intermediate_state_indices": None}],
    ids=str,
)
def test_sglangs_step_keeps_the_drafts_and_the_pool_independently(changes, place):
    prepare, run = CALLS["sglang", "decode"]
    with on(place) as device:
        run(Both("sglang", **changes), **prepare(**inputs_of(f"{DECODE}-buffer-out", device)))


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("engine", OURS)
def test_a_prefill_that_starts_from_nothing_returns_each_requests_state(engine, place):
    with on(place) as device:
        given = CALLS[engine, "prefill"].prepare(**inputs_of(f"{PREFILL}-out", device))
        given = {name: given[name] for name in given.keys() - {"states", "slots", "has_state", "checkpoint_chunks"}}
        if engine == "vllm":
            assert_same(engine, "mamba_chunk_scan_combined_varlen", chunk_size=128, **given)
        else:
            given |= {name: given[name][None] for name in ("x", "dt", "B", "C", "z", "out")}
            returns = dict.fromkeys(("return_varlen_states", "return_final_states", "return_intermediate_states"), True)
            assert_same(engine, "mamba_chunk_scan_combined", chunk_size=128, **given | returns)


def test_an_option_that_the_kernels_lack_is_refused():
    inputs = inputs_of(f"{SINGLE}-out")
    for engine in OURS.values():
        with pytest.raises(NotImplementedError, match="enable_stochastic_rounding"):
            engine.selective_state_update(**inputs, enable_stochastic_rounding=True)
        with pytest.raises(ValueError, match="out is None"):
            engine.selective_state_update(**inputs | {"out": None})
