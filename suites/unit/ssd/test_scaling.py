"""float16 operands in units of their own, where the cases do not go."""

import math

import pytest
import torch
from serving import KERNEL_PLACES, inputs_of, on

import mambatile
from mambatile.runtime import launch
from mambatile_reference.scan import scan
from mambatile_suites import testing

BACKENDS = pytest.mark.parametrize("backend", ["fused", "three-kernel"])


def scanned(backend, inputs):
    with mambatile.backend(backend):
        return mambatile.mamba_chunk_scan_combined(**inputs)


@BACKENDS
@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("spoiler", [torch.inf, torch.nan])
def test_an_infinity_in_one_channel_of_x_costs_the_others_no_accuracy(spoiler, backend, place):
    with on(place) as device:
        inputs = inputs_of("b1-l140-h1-p16-n16-fp16-slow-init", device)
        exact = scan(**{name: each for name, each in inputs.items() if name != "return_final_states"})[0][..., 1:]
        inputs["x"][0, 5, 0, 0] = spoiler
        y = scanned(backend, inputs)[0][..., 1:]
    assert (y - exact).norm() < torch.finfo(torch.float16).eps * exact.norm()


@BACKENDS
@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("change", ["growth", "huge state", "chunks of zeros", "tiny steps", "decay"])
def test_the_units_follow_a_state_far_outside_float16s_range(change, backend, place):
    with on(place, multiprocessors=2 if change == "decay" else 132) as device:  # with two, one walk takes all chunks
        inputs = inputs_of("b1-l260-h2-p80-n80-fp16-none-init-dt32", device)
        if change == "growth":  # by 2^8 in 64 tokens
            inputs["A"].fill_(0.087), inputs["dt"].fill_(1), inputs["C"].mul_(2.0**-12), inputs["x"].mul_(2.0**-12)
            inputs["initial_states"].zero_(), inputs["C"][:, 200:].zero_()
        elif change == "tiny steps":
            inputs["dt"].mul_(1e-9), inputs["initial_states"].zero_()
        elif change == "decay":  # of a huge state, to nothing
            (
                inputs["A"].fill_(-0.5),
                inputs["dt"].fill_(1),
                inputs["initial_states"].mul_(1e16),
                inputs["C"][:, :128].zero_(),
            )
        else:
            inputs["initial_states"][0, -1, -1, -1], inputs["C"][..., -1] = 1e7, 0
            inputs["x"][:, :200].mul_(change == "huge state")
        testing.assert_result(scanned(backend, inputs), inputs)


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_the_segments_of_each_row_have_that_rows_units(place):
    from mambatile.ssd.fused.backend import Config
    from mambatile.ssd.fused.segments import Cuts
    from mambatile.ssd.space import fixed

    with on(place) as device, fixed(Config(Cuts(3, "chain"))):
        inputs = inputs_of("b2-l200-h1-p16-n16-fp16-slow", device)
        inputs["x"][0] *= 2.0**-8
        testing.assert_result(scanned("fused", inputs), inputs)


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("reverse", [False, True])
def test_the_bounds_are_those_of_the_formulas(reverse, place):
    def spread(*sizes):
        return torch.randn(sizes, device=device) * 2.0 ** torch.randint(-6, 7, sizes, device=device)

    with on(place) as device:
        from mambatile.ssd import scaling, steps

        torch.manual_seed(0)
        x, B, C = ((spread(2, 128, count, 1) * spread(2, 128, count, 80) / 4).half() for count in (6, 2, 2))
        x[0, 0, 0, 0], B[1, 0, 0] = torch.inf, torch.inf
        A, tokens = torch.tensor([-1, 0.3, 0.1, -0.2, 0.4, 0], device=device), spread(2, 6, 4, 128)
        d = tokens[:, :, steps.STEP].uniform_(-0.4, 1).unflatten(2, (2, 64))
        d[:, 1].abs_(), d[1].mul_(2)
        decays = d * A[:, None, None] / math.log(2)
        g = tokens[:, :, steps.LOG_DECAY].unflatten(2, (2, 64)).copy_(decays.cumsum(3))
        bounds, place = scaling.new_bounds(x, 4, 64, False), steps.SHARE if reverse else steps.WEIGHT
        how = steps.Weighing(tokens, False, 64, place, weighs_B=reverse)
        launch.run(scaling.launches(x, B, C, A, how, bounds), x.device)

    X = x.float().abs().amax(3).clamp(max=65504).mT.unflatten(2, (2, 64))
    norms = (each.float().norm(dim=3).clamp(max=65504 * 128**0.5).mT.repeat_interleave(3, 1) for each in (B, C))
    (of_B, of_C), weight = (
        (each.unflatten(2, (2, 64)) for each in norms),
        tokens[:, :, place].abs().unflatten(2, (2, 64)),
    )
    stepped, other = (of_C, of_B) if reverse else (of_B, of_C)
    growth = torch.minimum(decays.clamp(min=0).sum(3), g.amax(3) - g.amin(3)).exp2()
    largest = ((of_B if reverse else X) * weight).amax(3), (stepped * d.abs()).amax(3) * other.amax(3) * growth
    expected = [*((each.log2().floor() - 14).exp2() for each in largest), (X * of_B * weight).sum(3)]
    torch.testing.assert_close(
        bounds[:4, :, :3], torch.stack(expected, 3).transpose(1, 2).flatten(0, 1), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("reverse", [False, True])
def test_each_sequence_of_a_chunk_has_the_unit_of_its_own_mixing_weights(reverse, place):
    def so_far(values):
        return values.flip(1).cummax(1).values.flip(1) if reverse else values.cummax(1).values

    with on(place) as device:
        from mambatile.ssd import scaling, steps

        torch.manual_seed(0)
        sizes = 2.0 ** torch.randint(-8, 9, (3, 1, 128, 2, 1), device=device)
        x, B, C = (torch.randn(3, 1, 128, 2, 16, device=device) * sizes).half()
        x[:, 64:] /= 64
        tokens, marks = torch.randn(1, 2, 4, 128, device=device), torch.zeros(2, 64, dtype=torch.int32, device=device)
        tokens[:, :, steps.STEP] *= 100 * 2.0 ** torch.randint(-8, 1, (128,), device=device)
        tokens[:, :, steps.STEP, 64:] /= 64
        tokens[:, :, steps.LOG_DECAY] *= 3
        marks[0, 20:], marks[0, 45:] = 1, 2
        how = steps.Weighing(tokens, False, 64, steps.SHARE if reverse else steps.WEIGHT, False, True, marks)
        bounds = scaling.new_bounds(x, 2, 64, True)
        launch.run(scaling.launches(x, B, C, -torch.ones(2, device=device), how, bounds), x.device)

    units = bounds[:2, :, scaling.UNITS * 64 :]
    for span in (slice(0, 20), slice(20, 45), slice(45, 64)):
        of_B, of_C = (each[0, span].float().norm(dim=2).T for each in (B, C))
        d, g = tokens[0, :, steps.STEP, span].abs(), tokens[0, :, steps.LOG_DECAY, span]
        own, others, back = (of_C * d, of_B, g) if reverse else (of_C, of_B * d, -g)
        largest = (own * so_far(others) * (so_far(back) - back).exp2()).amax(1, keepdim=True)
        assert (units[0, :, span] == (largest.log2().floor() - 14).exp2()).all()
    assert (units[1] == bounds[1, :, scaling.MIXING, None]).all()
