"""Each operator as PyTorch's compiler, autograd, autocast and CUDA graphs see it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layers import counted_launches
from serving import GPU, KERNEL_PLACES, PLACES, inputs_of, on
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mambatile
from mambatile_reference.norm import norm
from mambatile_suites.core import registry, storage

# The size that changes from call to call is left open.
SCAN = "b2-l{}-h2-p16-n16-c64-fp32-slow-D-z-bias-softplus-init"
PACKED = "b1-l{}-h2-p16-n16-c64-fp32-slow-D-packed-varlen"
STEP = "step-b{}-h4-g2-p8-n16-bf16-D-z-bias-softplus-pool"
NORM = "norm-r{}-g3-w16-fp32-z-bias"
CONV = "conv-b2-l{}-d8-fp32-bias-silu-init-final"
CONV_STEP = "convstep-b{}-d8-bf16-bias-silu-ring-pool"
LAYER = "layer-b1-l{}-h2-p8-n8-fp32-norm-proj-final"
SERVING = [
    "prefill-r2-l{}-h2-p8-n8-fp32-slow-D-indexed-checkpoints",
    "convprefill-r2-l{}-d8-fp32-bias-silu-indexed-fresh-out",
    "decode-b{}-t2-h1-p8-n8-fp32-each-slot0-out",
    "convdecode-b{}-t2-d8-fp32-tree-buffer",
]
EVERY = [SCAN, PACKED, STEP, NORM, CONV, CONV_STEP, LAYER, *SERVING]
GRADIENTS = registry.load("grad")


def operator_of(name):
    return registry.operator_of(registry.parse_case(name.format(9)))


def results(name, function, inputs):
    operator = operator_of(name)
    return operator.call(function, storage.duplicate(inputs))


def public(name):
    return operator_of(name).function


def differentiable(inputs):
    floats = {name: value for name, value in inputs.items() if torch.is_tensor(value) and value.is_floating_point()}
    return [value.requires_grad_() for value in floats.values()]


def gradients(outputs, leaves):
    outputs, generator = tree_leaves(outputs), torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
    return torch.autograd.grad(outputs, leaves, seeds)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "mambatile":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def forget_compiled_graphs():
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", EVERY)
def test_opcheck(name, place):
    with on(place) as device:
        inputs = inputs_of(name.format(9), device)
        with Recorder() as recorder:
            public(name)(**inputs)
        [(operator, arguments)] = recorder.calls
        if name != STEP:
            differentiable(inputs)
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("place", ["torch", GPU])
@pytest.mark.parametrize("name", EVERY)
def test_one_whole_graph_serves_every_length(name, place):
    # On a CPU, Inductor would spend most of a minute finding out what the C++ compiler can do.
    counter, function = CompileCounterWithBackend("inductor" if place == "gpu" else "aot_eager"), public(name)
    compiled = torch.compile(lambda **inputs: function(**inputs), fullgraph=True, backend=counter)
    with on(place) as device:
        for size in (5, 7, 70, 33):
            inputs = inputs_of(name.format(size), device)
            torch.testing.assert_close(results(name, compiled, inputs), results(name, function, inputs), rtol=0, atol=0)
    assert counter.frame_count == 2  # the first size, and then any


@pytest.mark.parametrize("name", [SCAN, STEP, NORM])
def test_a_traced_graph_runs_the_kernels_of_the_backend_that_is_chosen_when_it_runs(name):
    inputs, function = inputs_of(name.format(9)), public(name)
    tensors = {key: value for key, value in inputs.items() if torch.is_tensor(value)}
    graph = make_fx(lambda tensors: function(**inputs | tensors), tracing_mode="fake")(tensors)
    with mambatile.backend("cutile"), pytest.raises(RuntimeError, match="cuTile needs a CUDA GPU"):
        graph(tensors)
    with on("interpreter"):
        traced = results(name, lambda **given: graph({key: given[key] for key in tensors}), inputs)
        torch.testing.assert_close(traced, results(name, function, inputs), rtol=0, atol=0)


def test_the_first_use_of_a_name_may_be_inside_a_compiled_function(monkeypatch):
    monkeypatch.delitem(vars(mambatile), "rmsnorm_fn", raising=False)
    compiled = torch.compile(lambda x: mambatile.rmsnorm_fn(x, x[0], None, eps=0.0), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(torch.full((1, 2), 3.0)), torch.full((1, 2), 3.0))


def maybe_compiled(function, how):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager") if how == "compiled" else function


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("place", PLACES)
def test_the_scans_gradients_are_those_of_the_float64_reference(place, how):
    with on(place) as device:
        inputs = inputs_of(f"grad-{SCAN.format(70)}", device)
        found = GRADIENTS.call(maybe_compiled(public(SCAN), how), inputs)
    assert GRADIENTS.expect(inputs).judge(found, tf32=place != "torch").fault is None


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("place", PLACES)
def test_so_are_the_norms(place, how):
    with on(place) as device:
        inputs = inputs_of(NORM.format(70), device)
        leaves = differentiable(inputs)
        actual = gradients(maybe_compiled(public(NORM), how)(**inputs), leaves)
    for ours, exact in zip(actual, gradients(norm(**inputs), leaves), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_the_norms_bias_alone_may_need_its_gradient(place):
    with on(place) as device:
        inputs = inputs_of(NORM.format(9), device)
        bias = inputs["bias"].requires_grad_()
        actual, expected = (torch.autograd.grad(each(**inputs).sum(), bias) for each in (public(NORM), norm))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_backward_pass_follows_its_forward_pass_on_another_thread_and_under_another_backend(how):
    inputs, function = inputs_of(SCAN.format(9)), maybe_compiled(public(SCAN), how)
    leaves = differentiable(inputs)
    with on("interpreter"), counted_launches() as counts:
        with mambatile.backend("torch"):
            by_torch = function(**inputs)
        by_kernels = function(**inputs)
        gradients(by_torch, leaves)
    assert not counts["group_gradients"]
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(gradients, by_kernels, leaves).result()
    assert counts["group_gradients"] == 1


@pytest.mark.parametrize("name", [SCAN, NORM])
def test_transforms_and_tangents_get_the_torch_backend_or_an_error(name):
    inputs = inputs_of(name.format(5))
    x = inputs.pop("x")

    def loss(x):
        return tree_leaves(public(name)(x, **inputs))[0].sum()

    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, torch.ones_like(x)))).tangent

    torch.testing.assert_close(torch.func.grad(loss)(x).sum(), tangent(), rtol=1e-4, atol=1e-4)
    for attempt in (tangent, lambda: torch.func.grad(loss)(x)):
        with on("interpreter"), pytest.raises(NotImplementedError, match="transforms or forward-mode"):
            attempt()


def test_a_second_derivative_is_refused_after_a_kernel_and_given_by_the_torch_backend():
    inputs = inputs_of(NORM.format(2))
    x = inputs["x"].requires_grad_()
    assert torch.autograd.grad(mambatile.rmsnorm_fn(**inputs).sum(), x, create_graph=True)[0].requires_grad
    with on("interpreter"), pytest.raises(RuntimeError, match="rmsnorm_fn has second derivatives only"):
        torch.autograd.grad(mambatile.rmsnorm_fn(**inputs).sum(), x, create_graph=True)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", [SCAN, STEP.replace("bf16", "fp32"), NORM])
def test_autocast_changes_no_bit_of_the_results(name, place):
    with on(place) as device:
        inputs = inputs_of(name.format(9), device)
        expected = results(name, public(name), inputs)
        with torch.autocast(device.type, torch.bfloat16):
            torch.testing.assert_close(results(name, public(name), inputs), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY)
def test_a_cuda_graph_replays_on_new_values(name):
    """Capture runs on a side stream, so a launch on any but the current one would be missing from the graph."""
    with on("gpu") as device:
        static, new = inputs_of(name.format(9), device), inputs_of(name.format(9) + "-s1", device)
        expected, graph = results(name, public(name), new), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = results(name, public(name), static)
        for key, value in static.items():
            if torch.is_tensor(value):
                stored = tuple(slice(None if stride else 1) for stride in value.stride())
                value[stored] = new[key][stored]
        graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", EVERY)
def test_a_call_runs_on_its_tensors_gpu_not_the_current_one(name):
    with on("gpu"):
        first, second = (results(name, public(name), inputs_of(name.format(9), f"cuda:{index}")) for index in (0, 1))
    assert {each.device.index for each in tree_leaves(second)} == {1}
    torch.testing.assert_close(second, first, check_device=False)
