"""Strides of 2^31 and more, in every operator. Only the pages that hold values are ever touched."""

import pytest
import torch
from serving import PLACES, on

from mambatile.runtime.launch import Gpu, StandIn, standing_in
from mambatile.runtime.toolchain import compile_obstacle
from mambatile_suites.core import registry, storage

# A case, the argument that is spread out, and the axis along which.
SPREAD = [
    ("norm-r2-g2-w32-bf16-z-heads", "x", 0),
    ("normgrad-r2-w32-bf16-z", "z", 0),
    ("step-b2-h2-p16-n16-bf16-statebf16-D", "state", 0),
    ("convgrad-b2-l9-d16-bf16-silu-init-final", "x", 0),
    ("convstep-b2-d16-bf16-indexed", "conv_state", 0),
    ("layergrad-b2-l9-h2-p8-n8-bf16-norm", "zxbcdt", 0),
    ("grad-b1-l9-h2-p16-n16-bf16-D", "x", 2),
]


def spread(tensor, axis):
    strides = [2**31 if each == axis else stride for each, stride in enumerate(tensor.stride())]
    return tensor.new_empty(2**31 + tensor.numel()).as_strided(tensor.shape, strides).copy_(tensor)


def called(name, device, argument=None, axis=0):
    case = registry.parse_case(name)
    operator = registry.operator_of(case)
    inputs = operator.make_inputs(case, torch.device(device))
    return operator.call(operator.function, inputs | ({argument: spread(inputs[argument], axis)} if argument else {}))


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize(("name", "argument", "axis"), SPREAD)
def test_a_huge_stride_changes_no_result(name, argument, axis, place, monkeypatch):
    if place == "interpreter":  # which would fill all 4 GiB with NaN, and keep a ledger of them
        monkeypatch.setattr("mambatile.runtime.poison._poisoned", lambda tensor: tensor)
        monkeypatch.setattr("mambatile_reference.interpreter.launching.find_race", lambda *_: None)
    with on(place) as device:
        torch.testing.assert_close(*(storage.unpacked(called(name, device, each, axis)) for each in (argument, None)))


@pytest.mark.skipif(bool(compile_obstacle(90)), reason="needs tileiras")
@pytest.mark.parametrize(("name", "argument", "axis"), SPREAD[1:5])
def test_the_kernels_compile_with_int64_indices(name, argument, axis):
    from mambatile.runtime.cutile_internals import wide_parameters
    from mambatile.runtime.export import export

    launches = []
    with standing_in(StandIn("meta", Gpu("H100", 90, 132), launches.append)):
        called(name, "meta", argument, axis)
    wide = [each for each in launches if any(wide_parameters(each.kernel))]
    assert wide
    assert all(export(each, 90, "cubin") for each in wide)


@pytest.mark.gpu
def test_the_norm_takes_a_slice_of_one_row_of_over_2_to_the_31_elements():
    norm = registry.load("norm").function
    qkv = torch.empty(1, 139900, 15360, dtype=torch.bfloat16, device="cuda").normal_()
    weight = torch.ones(5120, device="cuda")
    torch.testing.assert_close(norm(qkv[:, :, :5120], weight, None)[0, -9:], norm(qkv[0, -9:, :5120], weight, None))
