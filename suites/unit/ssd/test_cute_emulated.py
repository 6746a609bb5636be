"""The Hopper kernels' own PTX, through their real launchers, on an emulator. `ptx_machine` says what that can show."""

import random
from contextlib import contextmanager
from functools import cache
from unittest import mock

import ptx_machine
import pytest
import torch

import mambatile
import mambatile_reference
from mambatile.prefill import api
from mambatile.runtime import launch
from mambatile.runtime.cute.kernels import CuteKernel, compiled_as
from mambatile.runtime.cute.toolchain import DSL, TESTED, builds
from mambatile.ssd import backends
from mambatile.ssd.backward.cute import host
from mambatile.ssd.cute import policy, schedule
from mambatile_suites.check.examine import Depth, Examiner, Outcome
from mambatile_suites.core import registry, storage
from mambatile_suites.core.supports import Supports
from mambatile_suites.operators.scan.inputs import shape_of

pytestmark = pytest.mark.skipif(
    builds().get(DSL) != TESTED, reason=f"the emulator knows how CuTe DSL {TESTED} lays a kernel's parameters out"
)
CPU, SERVED = torch.device("cpu"), "D-bias-softplus-indexed-out-sliced-fresh"


@cache
def program_of(kernel):
    return ptx_machine.parse(compiled_as(kernel, "ptx").decode())


def scalars_of(bound):
    for each in bound:
        if isinstance(each, tuple):
            yield from scalars_of(each)
        else:
            yield ptx_machine.encode(each, "f32") if isinstance(each, float) else each


def walk_parameters(kernel, arrays, sizes, *rest):
    """Return its tensor maps, its other parameters and its warps."""
    batch, length, heads, groups, headdim, dstate, *_ = sizes
    by_head, by_group = (headdim, 64, length, heads, batch), (dstate, 64, length, groups, batch)
    shapes = zip(arrays, (by_head, by_group, by_group, by_head, by_head), strict=False)
    maps = [ptx_machine.TensorMap(at, axes, (token, token, head, row)) for (at, _, row, token, head), axes in shapes]
    return maps, (arrays, sizes, *rest), 4 * (2 + kernel.config.tiles)


def gradient_parameters(kernel, mapped, arrays, sizes, *rest):
    batch, length, heads, groups, headdim, dstate, _, chunks, *_ = sizes
    by_head, by_group = (headdim, length, heads, batch), (dstate, length, groups, batch)
    of_states = dstate, headdim, heads, batch * chunks
    shapes = zip(mapped, (*[by_head] * 3, *[by_group] * 4, by_head, of_states, of_states), strict=True)
    maps = [ptx_machine.TensorMap(at, axes, (row, head, outer)) for (at, _, outer, row, head), axes in shapes]
    return maps, (arrays, sizes, *rest), 12


def emulate(each, resident):
    kernel, program = each.kernel, program_of(each.kernel)
    describe = {"hopper_walk": walk_parameters, "hopper_gradients": gradient_parameters}[kernel.name]
    maps, rest, warps = describe(kernel, *kernel.bind(*each.arguments))
    scalars = zip(program.scalars, scalars_of(rest), strict=True)
    parameters = dict([*scalars, *zip(program.tensor_maps, maps, strict=False)])
    memories = [tensor.untyped_storage() for tensor in each.arguments if isinstance(tensor, torch.Tensor)]
    spans = [(memory.data_ptr(), memory.data_ptr() + memory.nbytes()) for memory in memories]
    blocks = [ptx_machine.Block(number, warps, parameters, spans) for number in range(each.grid[0])]
    ptx_machine.run_grid(program, blocks, resident, random.Random(0))


@contextmanager
def emulated(sms, resident=2):
    """The policy plans for so many SMs, and the GPU has room for so many blocks."""

    def run(each):
        return emulate(each, resident) if isinstance(each.kernel, CuteKernel) else interpreter.run(each)

    with mambatile_reference.interpret(90, sms):
        interpreter = launch.stand_in_for(CPU)
    with (
        launch.standing_in(launch.StandIn("cpu", interpreter.gpu, run)),
        mambatile.backend("cute"),
        mock.patch.dict(vars(backends.dispatch.backends["cute"]), unavailable=lambda device: None),
        mock.patch.dict(vars(api.dispatch.backends["cute"]), unavailable=lambda device: None),
        mock.patch.object(host, "cute_obstacle", return_value=None),
    ):
        yield interpreter.gpu


def examined(name, sms, depth=Depth.ONE_CALL, resident=2):
    case = registry.parse_case(name)
    with emulated(sms, resident):
        found = Examiner(registry.operator_of(case).function, Supports(), True, CPU, True, True).examine(case, depth)
    assert found.outcome is Outcome.PASSED, found.message
    return found


def test_a_packed_row_with_every_option_equals_the_reference():
    assert examined("b1-l150-h2-n64-bf16-slow-Dp-z-bias-softplus-limit-init-packed-sliced", 1).element_share > 0


def test_so_do_its_gradients():
    name = "grad-b1-l140-h1-n64-bf16-slow-D-bias-softplus-init-packed"
    with mock.patch.object(host, "launch", wraps=host.launch) as fused:
        assert examined(name, 1).element_share > 0
    assert fused.called


@pytest.mark.parametrize(
    ("name", "segments", "tiles"),
    [
        ("b1-l300-h1-n64-bf16-slow-init", 3, 1),
        pytest.param("b2-l700-h2-p80-n72-bf16-slow-D-z-init", 3, 2, marks=pytest.mark.slow),
        pytest.param("b1-l1000-h1-n256-bf16-slow-D", 4, 1, marks=pytest.mark.slow),
        pytest.param("b1-l700-h1-n256-fp16-slow-big-z-init", 3, 1, marks=pytest.mark.slow),
        pytest.param("b1-l700-h1-n128-fp16-slow-init", 2, 1, marks=pytest.mark.slow),
    ],
)
def test_a_chain_equals_the_reference_even_if_one_block_runs_at_a_time(name, segments, tiles, monkeypatch):
    shape = shape_of(registry.parse_case(name))
    teams = policy.count_tiles(shape) // tiles
    plan = schedule.in_a_chain(teams, shape.batch * teams, -(-shape.length // 64), segments, 0.5)
    monkeypatch.setattr(policy, "chosen", lambda *_: policy.Estimate(0, policy.configs(shape)[tiles - 1], plan))
    assert examined(name, plan.blocks, resident=1).element_share > 0


def test_the_scores_reach_the_gradients_of_dt_and_A_with_16_bits():
    """One chunk from a state of zero has no other rounding. In bfloat16 they would leave an error of 2e-3."""
    inputs = registry.load("scan").make_inputs(registry.parse_case("b1-l128-h1-n64-bf16-slow-dt32"), CPU)
    wanted, dy = [inputs[name].requires_grad_() for name in ("dt", "A")], inputs["x"].flip(1)

    def gradients():
        return torch.autograd.grad(mambatile.mamba_chunk_scan_combined(**inputs)[0], wanted, dy)

    with emulated(1):
        found = gradients()
    for each, expected in zip(found, gradients(), strict=True):
        assert (each - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sms"),
    [
        ("b5-l600-h2-n64-bf16-slow-D-init-packed-int64", 4),
        ("b2-l200-h2-p80-n72-bf16-slow-Dp-init-dt32-narrow", 3),
        ("b1-l400-h1-p128-n256-bf16-slow-D-z-init-packed", 8),
        ("b1-l200-h1-p128-n256-bf16-slow-spikes-init", 1),
        ("b2-l9-h2-p8-n8-bf16-slow-D-z-init-strided-misaligned", 2),
        ("b1-l200-h2-n128-bf16-slow-negative-z-init", 1),
        ("b2-l100-h2-n64-bf16-slow-faint-init-expanded", 1),
        ("b1-l200-h1-n64-bf16-extreme-idle-init-packed-seqs60-falling", 1),
        ("b1-l300-h1-n128-fp16-none-big-z-init", 3),
        ("b1-l300-h1-p128-n256-fp16-none-bigstep", 8),
        ("b1-l200-h1-n64-fp16-none-biggate-z", 1),
        ("prefill-r7-l150-h4-g2-p24-n24-fp16-slow-Dp-z-big-stateless-fresh-padded-empty-int64", 3),
        ("prefill-r2-l900-h1-n64-bf16-slow-statefp16-limit-given-checkpoints", 8),
        (f"prefill-r12-l100-h2-n64-bf16-slow-{SERVED}-checkpoints", 2),
        ("grad-b2-l300-h4-g2-n128-bf16-slow-D-z-bias-softplus-limit-init-packed-sliced", 3),
        ("grad-b1-l130-h7-p80-n72-bf16-slow-D-bias-init-packed-at70-dt32", 8),
        ("grad-b2-l9-h2-p8-n8-bf16-fast-D-softplus-spikes", 1),
        ("grad-b1-l200-h2-p128-n128-bf16-extreme-idle-init-packed-seqs60-falling", 1),
        ("grad-b1-l200-h2-n64-bf16-slow-negative-init-stateonly", 1),
        ("layergrad-b1-l150-h2-n64-bf16-norm-packed", 2),
    ],
)
def test_it_equals_the_reference(name, sms):
    assert examined(name, sms).element_share > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "b1-l500-h1-n64-bf16-slow-D-init-packed",
        f"prefill-r3-l200-h1-n64-bf16-slow-{SERVED}",
        "grad-b1-l300-h1-n64-bf16-slow-D-init-packed",
        "grad-b1-l300-h1-n64-bf16-slow-D-init-packed-at128.256",
    ],
)
def test_no_sequence_changes_a_bit_of_another(name):
    assert "isolation" in examined(name, 4, Depth.SAME_SHAPE).held


@pytest.mark.slow
def test_a_cut_request_overwrites_its_slot_last_even_if_one_block_runs_at_a_time():
    for resident in (1, 6):
        assert examined("prefill-r2-l1700-h1-p16-n16-bf16-none-statebf16-D-indexed", 6, resident=resident).element_share


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sms"),
    [("b3-l300-h2-n128-bf16-slow-D-init", 2), ("b1-l600-h2-n128-bf16-slow-D-init", 4), ("b1-l600-h1-n64-fp16-slow", 4)],
)
def test_every_configuration_and_plan_but_a_chain_gives_the_same_bits_with_one_block_at_a_time(name, sms, monkeypatch):
    case, results = registry.parse_case(name), []
    shape, inputs = shape_of(case), registry.load("scan").make_inputs(case, CPU)
    with emulated(sms, resident=1) as gpu:
        options = [each for config in policy.configs(shape) for each in policy.estimates(shape, config, False, gpu)]
        for option in (each for each in options if not each.plan.is_chain):
            monkeypatch.setattr(policy, "chosen", lambda *_, option=option: option)
            results.append(mambatile.mamba_chunk_scan_combined(**inputs))
    assert len(results) >= 4
    assert all(storage.same_bits(each, results[0]) for each in results)
