"""What a default run covers, derived from each operator's signature and from the shapes of real models."""

import inspect
import itertools

import pytest
import torch
import zoo

from mambatile_suites.check.examine import Depth, Examiner
from mambatile_suites.check.plan import meta_inputs
from mambatile_suites.core import registry, storage
from mambatile_suites.core.case import DTYPES
from mambatile_suites.core.supports import Supports
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.inputs import make_inputs

CPU = torch.device("cpu")
MODEL_HEADS = [(64, 128), (64, 64), (128, 256), (80, 128)]
ONLY_ON_A_GPU = {"wide", "stream", "graph"}
SERVING = {"prefill", "convprefill", "decode", "convdecode"}
# mamba_ssm has no backward pass for a call that returns the sequences' states.
NOT_VARIED = {("grad", "cu_seqlens"), ("grad", "return_varlen_states")}
NOT_VARIED |= {("convdecode", "cache_seqlens")}  # a ring takes none of the keywords for serving
EXTENDED = {
    "decode": "step",
    "convdecode": "convstep",
}  # one function, whose keywords for serving only the first varies


def parameters_of(operator):
    return inspect.signature(registry.load(EXTENDED.get(operator, operator)).function).parameters


def is_varied(operator, name):
    is_for_serving = (
        operator in EXTENDED.values() and parameters_of(operator)[name].kind == inspect.Parameter.KEYWORD_ONLY
    )
    return not is_for_serving and (operator, name) not in NOT_VARIED


ARGUMENTS = [(each, name) for each in registry.names() for name in parameters_of(each) if is_varied(each, name)]


def arguments_of(case):
    inputs = meta_inputs(case)
    return {
        name: inputs.get(name, each.default) for name, each in parameters_of(registry.operator_of(case).name).items()
    }


def dtypes_of(call):
    return {name: each.dtype for name, each in storage.tensors_of(call).items()}


@pytest.mark.parametrize(("operator", "name"), ARGUMENTS)
def test_every_argument_in_the_signature_is_varied(operator, name):
    described = registry.load(operator)
    cases = [*described.fixed, *described.covering()]
    calls = [arguments_of(case) for case in cases]
    tensors = [call[name] for call in calls if torch.is_tensor(call[name])]
    if not tensors:
        twins = ((case, twin) for case in described.fixed for twin in case.with_other_scalars())
        assert any(arguments_of(case)[name] != arguments_of(twin)[name] for case, twin in twins)
        return

    parameter = inspect.signature(described.function).parameters.get(name, parameters_of(operator)[name])
    assert (len(tensors) < len(calls)) == ("None" in str(parameter.annotation))
    assert {tensor.is_contiguous() for tensor in tensors} == {True, False}
    assert {tensor.storage_offset() % 2 for tensor in tensors} == {0, 1}
    if name in ("x", "zxbcdt", "outproj_weight", "outproj_bias", "out", "draft_states"):  # these follow another's dtype
        assert len({tensor.dtype for tensor in tensors}) == len(DTYPES)
        return
    if operator in SERVING and not tensors[0].is_floating_point():  # their indices change width together
        assert {tensor.dtype for tensor in tensors} in ({torch.bool}, {torch.int32, torch.int64})
        return
    kinds = [dict(each) for each in {tuple(dtypes_of(call).items()) for call in calls if call[name] is not None}]
    differences = (
        {key for key in one.keys() & other.keys() if one[key] != other[key]}
        for one, other in itertools.combinations(kinds, 2)
    )
    assert {name} in differences


@pytest.mark.parametrize("operator", registry.names())
def test_a_case_with_other_scalars_fits_the_same_tensors(operator):
    for case in registry.load(operator).fixed[:12]:
        for twin in (each for each in case.with_other_scalars() if not each.flaw()):
            one, other = (storage.tensors_of(meta_inputs(each)) for each in (case, twin))
            assert all(one[name].shape == other[name].shape for name in one.keys() & other.keys()), twin.name


@pytest.mark.parametrize("operator", ["scan", "grad", "step"])
def test_each_models_head_meets_each_dtype_and_each_option(operator):
    described = registry.load(operator)
    options = set(described.case.OPTIONS) - ONLY_ON_A_GPU
    for head in MODEL_HEADS:
        cases = [case for case in described.covering() if (case.headdim, case.dstate) == head]
        assert options <= {option for case in cases for option in case.options}
        for dtype, pair in itertools.product(DTYPES, itertools.combinations(["z", "bias", "softplus", "narrow"], 2)):
            states = {case.options.intersection(pair) for case in cases if case.dtype == dtype}
            assert len(states) == 4, (head, dtype, pair)


@pytest.mark.parametrize("operator", registry.names())
def test_the_main_jobs_brief_coverage_has_each_shape_in_each_dtype_and_every_option(operator):
    described = registry.load(operator)
    brief, thorough = described.covering(brief=True), described.covering()
    assert {word for case in brief for word in case.options} == {word for case in thorough for word in case.options}
    for shape, dtype in itertools.product(described.coverage.shapes, DTYPES):
        assert any(case.dtype == dtype and has_shape(case, shape) for case in brief)


def has_shape(case, shape):
    words = {*(f"{letter}{getattr(case, size)}" for letter, size in case.SIZES.items()), *case.options}
    return words >= set(shape.split("-"))


def test_the_covering_cases_catch_each_production_fault():
    unseen = {name: Examiner(getattr(zoo, name), Supports(), True, CPU) for name in zoo.production.FAULTS}
    scan = registry.load("scan")
    for name in ("keeps_the_softplus_by_shape", "keeps_the_limit_by_shape"):
        examiner = unseen.pop(name)
        faults = (examiner.examine(case, Depth.FULL).fault or "" for case in scan.fixed)
        assert any("with the same tensors and the arguments of" in fault for fault in faults)
    cases = sorted(scan.covering(), key=lambda case: (case.length > 70, case.length < 2000))
    for case in cases:
        unseen = {name: each for name, each in unseen.items() if not each.examine(case, Depth.ONE_CALL).fault}
    assert not unseen


def test_labels_fall_and_pad_and_cu_seqlens_ends_early():
    def sequences(words):
        inputs = make_inputs(Case.parse(f"b1-l8-h1-n4-fp32-packed-varlen-at2.4-{words}"), CPU)
        return inputs["seq_idx"].tolist()[0], inputs["cu_seqlens"].tolist()

    assert sequences("falling") == ([0, 0, 2, 2, 1, 1, 1, 1], [0, 2, 4, 8])
    assert sequences("padded") == ([0, 0, 1, 1, 2, 2, -1, -1], [0, 2, 4, 6])
    assert sequences("early") == ([0, 0, 1, 1, 2, 2, 2, 2], [0, 2, 4])


@pytest.mark.parametrize(
    "name", ["b2-l40-h2-p8-n8-fp32-slow-D-z-packed-padded", "grad-b2-l40-h2-p8-n8-fp32-slow-D-packed-padded"]
)
def test_padding_may_hold_anything_and_the_token_before_it_may_not(name):
    def spoiling(shift):
        def scan(**inputs):
            out, final = zoo.plain_chunks(**inputs)
            padding = (
                inputs["seq_idx"].roll(-shift, 1)[..., None, None] < 0 if "seq_idx" in inputs else torch.tensor(False)
            )
            return out.masked_fill(padding, torch.nan), final

        return Examiner(scan, Supports(), True, CPU).examine(registry.parse_case(name), Depth.ONE_CALL).fault

    assert spoiling(0) is None
    assert "token 29 to 30" in spoiling(1)
