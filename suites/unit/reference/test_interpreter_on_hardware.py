"""Each operation and each kernel, run on a GPU and on the interpreter."""

import functools
import math

import pytest
import torch

ct = pytest.importorskip("cuda.tile")

import mambatile  # noqa: E402
from mambatile.runtime import launch  # noqa: E402
from mambatile.runtime.export import export, signature  # noqa: E402
from mambatile.runtime.launch import Launch, StandIn, gpu_of, standing_in  # noqa: E402
from mambatile_reference.interpreter.launching import run_launch  # noqa: E402
from mambatile_reference.interpreter.operations import Operations  # noqa: E402
from mambatile_suites.operators.scan.case import Case  # noqa: E402
from mambatile_suites.operators.scan.inputs import make_inputs  # noqa: E402

GPU = torch.device("cuda")
S = 64


@ct.kernel
def exact_operations(a, b, out):
    x = ct.load(a, (0, 0), (S, S), padding_mode=ct.PaddingMode.ZERO, latency=3)
    y = ct.load(b, (0, 0), (S, S))
    zero, index = ct.zeros((S, S), ct.float32), ct.arange(S, dtype=ct.int32)
    ct.store(out, (0, 0), x)
    ct.store(out, (1, 0), x.astype(ct.bfloat16).astype(ct.float32))
    ct.store(out, (2, 0), x.astype(ct.float16).astype(ct.float32))
    ct.store(out, (3, 0), x.astype(ct.tfloat32).astype(ct.float32))
    ct.store(out, (4, 0), x + y, latency=2)
    ct.store(out, (5, 0), x - y)
    ct.store(out, (6, 0), x * y)
    ct.store(out, (7, 0), x / y)
    ct.store(out, (8, 0), -ct.abs(x).transpose())
    ct.store(out, (9, 0), ct.where(x < y, x, -math.inf) + ct.where(x > y, 1.0, zero))
    ct.store(out, (10, 0), ct.where(index[:, None] >= index[None, :] * 2 + 1, y, 0.0))
    ct.store(out, (11, 0), ct.extract(y.reshape((2 * S, S // 2)), (1, 5), (S, 1)) + zero)
    ct.store(out, (12, 0), (x.astype(ct.bfloat16) * y.astype(ct.bfloat16)).astype(ct.float32))
    ct.store(out, (13, 0), x.astype(ct.bfloat16) * y)
    ct.store(out, (14, 0), zero + (ct.bid(0) + 10 * ct.num_blocks(0) + 100 * ct.num_blocks(1)))
    ct.store(out, (15, 0), ct.bitcast(ct.bitcast(y, ct.int32) & 0x7F800000, ct.float32) * ct.num_tiles(a, 1, (4, 8)))
    ct.store(out, (16, 0), ct.transpose(ct.reshape(ct.expand_dims(y, 0), (S, S))) + ct.astype(index, ct.float32))
    ct.store(out, (17, 0), ct.sqrt(ct.abs(y)) + ct.ones((S, S), ct.float32))
    power = ct.bitcast(ct.bitcast(y, ct.int32) & 0x7F800000, ct.float32)
    ct.store(out, (18, 0), ct.truediv(1.0, power, rounding_mode=ct.RoundingMode.APPROX))


def sum_and_largest(total, largest, term, other):
    return total + term, ct.maximum(largest, other)


@ct.kernel
def approximate_operations(a, b, out):
    x, y = ct.load(a, (0, 0), (S, S)), ct.load(b, (0, 0), (S, S))
    ct.store(out, (0, 0), ct.exp(x * 8.0))
    ct.store(out, (1, 0), ct.exp2(x * 64.0 - 150.0, flush_to_zero=True))
    ct.store(out, (2, 0), ct.log(x + 1.0))
    ct.store(out, (3, 0), ct.cumsum(x, axis=1))
    ct.store(out, (4, 0), ct.mma(x.astype(ct.bfloat16), y.astype(ct.bfloat16), x))
    ct.store(out, (5, 0), ct.mma(x.astype(ct.float16), y.astype(ct.float16), x))
    ct.store(out, (6, 0), ct.mma(x.astype(ct.tfloat32), y.astype(ct.tfloat32), x))
    ct.store(out, (7, 0), ct.sum(x, 1, keepdims=True) + ct.sum(y, 0))
    ct.store(out, (8, 0), ct.truediv(x, y, rounding_mode=ct.RoundingMode.APPROX, flush_to_zero=True))
    ct.store(out, (9, 0), ct.rsqrt(x) * ct.tanh(y))
    ct.store(out, (10, 0), ct.tanh(y, rounding_mode=ct.RoundingMode.APPROX) / 256 + 1.0)  # good to 2^-10 only
    ct.store(out, (11, 0), ct.log2(x + 1.0))
    stack = x.reshape((2, S // 2, S))
    batched = ct.mma(stack.astype(ct.bfloat16), ct.broadcast_to(y, (2, S, S)).astype(ct.bfloat16), stack)
    ct.store(out, (12, 0), batched.reshape((S, S)))
    ct.store(out, (13, 0), ct.scan((x, y), 1, sum_and_largest, (0.0, 0.0))[0])
    ct.store(out, (14, 0), ct.scan((x, y), 0, sum_and_largest, (0.0, 0.0), reverse=True)[1])


def put(out, row, tile, order="C"):
    ct.store(out, (row, 0), tile, order=order, allow_tma=False)


@ct.kernel
def indexing_operations(a, b, out):
    """Split into teams of warps by tileiras 13.4, this hangs an H100. So it has no TMA, and occupancy 2."""
    x, y = ct.load(a, (0, 0), (S, S), order=(1, 0), allow_tma=False), ct.load(b, (0, 0), (S, S), allow_tma=False)
    zero, index = ct.full((S, S), 0.0, ct.float32), ct.arange(S, dtype=ct.int32)
    row, column = index[:, None] - 5, index[None, :].astype(ct.int64) * 2 - 9
    put(out, 0, ct.maximum(x, y) - ct.minimum(x, 0.5), order="F")
    put(out, 1, ct.broadcast_to(ct.max(x, 1, keepdims=True) - ct.min(y), (S, S)))
    put(out, 2, (row // 3 + column % 7).astype(ct.float32))
    put(out, 3, ct.where((x < y) & ~(row > 9) | (column == 1), x, zero) + ct.sum(x < y))
    put(out, 4, ct.gather(b, (row, column), mask=row != 2, padding_value=-1.0))
    ct.scatter(out, (5 * S + index[:, None], S - 1 - index[None, :]), y)
    count = ct.load(b, (0, 0), ()).astype(ct.int32) % 2 + 2
    halves = (ct.zeros((S // 2, S), ct.float32), ct.zeros((S // 2, S), ct.float32))
    for step in range(count):
        if ct.load(b, (step, 0), (1, 1), allow_tma=False).item() > -1.0:
            added, rest = (), b.slice(0, count, S)
            for half in ct.static_iter(range(2)):
                part = ct.load(rest, (half, 0), (S // 2, S), padding_mode=ct.PaddingMode.ZERO, allow_tma=False)
                added += (halves[half] + part,)
            halves = added
    put(out, 6, ct.cat(halves, 0))
    put(out, 7, ct.permute(y.reshape((4, S // 4, S)), (1, -1, 0)).permute((0, 2, 1)).reshape((S, S)))
    put(out, count.astype(ct.int64) * 0 + 8, (-column + ct.cdiv(row + 5, 3) + -(x < y)).astype(ct.float32))


def both_ways(kernel, *tensors, occupancy=None):
    on_gpu = [tensor.cuda() for tensor in tensors]
    launch.run([Launch(kernel, (1,), tuple(on_gpu), occupancy)], GPU)
    run_launch(Launch(kernel, (1,), tensors))
    return on_gpu[-1].cpu().split(S), tensors[-1].split(S)


def test_the_hardware_tests_use_every_operation_of_the_interpreter(monkeypatch):
    names, used = {name for name in vars(Operations) if not name.startswith("_")}, set()
    for name in names:
        real = getattr(Operations, name)
        spy = lambda *args, name=name, real=real, **kwargs: used.add(name) or real(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr(Operations, name, functools.wraps(real)(spy))
    for kernel in (exact_operations, approximate_operations, indexing_operations):
        run_launch(Launch(kernel, (1,), (torch.ones(S, S), torch.ones(S, S), torch.empty(19 * S, S))))
    assert used == names


@pytest.mark.parametrize("kernel", [exact_operations, approximate_operations, indexing_operations])
def test_cutile_accepts_the_hardware_tests(kernel):
    assert export(Launch(kernel, (1,), tuple(torch.empty(3, S, S))), 90, "tileir_bytecode")


@pytest.mark.gpu
def test_exact_operations_give_the_same_bits():
    torch.manual_seed(0)
    a = torch.randn(S - 3, S - 5) * torch.logspace(-9, 6, S - 5)
    # Halfway between two values of bfloat16, and of float16 and tf32, with an even and an odd one below.
    a[0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11])
    a[1, :2] = torch.tensor([math.inf, math.nan])
    hardware, interpreted = both_ways(exact_operations, a, torch.randn(S, S), torch.empty(19 * S, S))
    torch.testing.assert_close(interpreted, hardware, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_indexing_operations_give_the_same_bits():
    torch.manual_seed(0)
    hardware, interpreted = both_ways(indexing_operations, *torch.randn(2, S, S), torch.empty(9 * S, S), occupancy=2)
    torch.testing.assert_close(interpreted, hardware, rtol=0, atol=0)


@pytest.mark.gpu
def test_approximate_operations_agree_to_float32_rounding():
    torch.manual_seed(0)
    hardware, interpreted = both_ways(approximate_operations, *torch.rand(2, S, S) + 0.1, torch.empty(15 * S, S))
    # Rounding the operands of a product in another way would show at 1e-4, and not flushing to zero at 1.
    torch.testing.assert_close(interpreted, hardware, rtol=1e-5, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "b2-l512-h4-n128-bf16-slow-D-init",
        "b2-l300-h6-g2-p80-n48-bf16-slow-Dp-z-bias-softplus-limit-init-sliced",
        "b1-l256-h2-n64-fp16-none-init-big-s1",
        "b2-l391-h3-p24-n20-fp32-slow-D-z-bias-softplus-init",
    ],
)
def test_each_kernel_gives_the_same_results_from_the_same_inputs(name):
    launches = []
    with standing_in(StandIn("cuda", gpu_of(GPU), launches.append)), mambatile.backend("three-kernel"):
        mambatile.mamba_chunk_scan_combined(**make_inputs(Case.parse(name), GPU))
    assert len(launches) == 3

    for each in launches:
        derived = ct.compilation.KernelSignature.from_kernel_args(
            each.hinted_kernel(), each.arguments, ct.compilation.CallingConvention.cutile_python_v1()
        )
        assert signature(each).parameters == derived.parameters  # what the compile check assumes without a GPU
        copies = tuple(value.cpu() if torch.is_tensor(value) else value for value in each.arguments)
        launch.run([each], GPU)
        run_launch(each._replace(arguments=copies))
        for hardware, interpreted in zip(each.arguments, copies, strict=True):
            if torch.is_tensor(hardware):
                # A last-bit difference in a sum flips a few roundings. Rounding differently would move them all.
                eps = 2**-7 if "bf16" in name else 2**-10
                difference = (hardware.cpu().double() - interpreted.double()).norm()
                print(name, tuple(hardware.shape), difference / interpreted.double().norm() / eps)
                assert difference <= 0.05 * eps * interpreted.double().norm()
