"""The comparison of two trainings. The command itself takes minutes on a CPU."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import one_hot

from mambatile_reference.peers import MAMBA_SSM
from mambatile_suites.core.device import default_device
from mambatile_suites.core.status import Status
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.training import task
from mambatile_suites.training.command import step_row
from mambatile_suites.training.loop import History, Recipe, judge, train
from mambatile_suites.training.sides import SIDES

RECIPE = Recipe(Case.parse("b1-l32-h1-p16-n16-c32-fp32"), layers=1, vocabulary=16, learning_rate=1e-2)
FALLING = [3 - step / 20 for step in range(40)]


def history(losses=FALLING, gradient=1.0):
    return History(10**6, losses, {"weight": torch.full((4,), gradient)})


@pytest.mark.parametrize(
    ("ours", "theirs", "without_scan", "status"),
    [
        (history([1.005 * each for each in FALLING], 1.05), history(), 2.0, Status.PASSED),
        (
            history(FALLING[:15] + [1.03 * each for each in FALLING[15:20]] + FALLING[20:]),
            history(),
            2.0,
            Status.FAILED,
        ),
        (history(gradient=2.0), history(), 2.0, Status.FAILED),
        (history([*FALLING[:-1], math.nan]), history(), 2.0, Status.FAILED),
        (history(gradient=math.nan), history(), 2.0, Status.FAILED),
        (history(), history([math.nan] * 40), 2.0, Status.CANNOT_JUDGE),
        (history(), history(), 1.0, Status.CANNOT_JUDGE),
    ],
)
def test_trainings_pass_if_they_track_and_have_learnt_what_needs_the_scan(ours, theirs, without_scan, status):
    assert judge(ours, theirs, without_scan)[0] == status


def test_the_least_loss_is_what_the_best_guess_from_so_many_tokens_reaches():
    tokens = next(task.batches(20000, 4, 16, seed=0))
    seen = one_hot(tokens[:, :3], 16).amax(1)
    known, was_seen = seen.sum(1), seen.gather(1, tokens[:, 3:])[:, 0].bool()
    chance = torch.where(was_seen, 1 / 4, (1 - known / 4) / (16 - known))
    assert task.least_loss(16, 3) == pytest.approx(-chance.log().mean().item(), rel=0.01)


def test_a_steps_row_has_both_sides_medians_and_peaks():
    ours, theirs = (replace(history(), seconds=[0.01 * n, 0.02 * n, 9], peak_bytes=n << 30) for n in (1, 2))
    row = step_row(RECIPE, dict(zip(SIDES, ([ours], [theirs]), strict=True)))
    assert row == "| 1.0M parameters, 1 x 32 tokens | 20.0 ms | 40.0 ms | 2.00x | 1.00 GiB | 2.00 GiB |"


@pytest.mark.skipif(bool(MAMBA_SSM.absence()), reason="mamba_ssm is not installed")
def test_two_steps_on_either_side_give_the_same_losses_and_gradients():
    pytest.importorskip("transformers")
    pytest.importorskip("cuda.tile")
    ours, theirs = (train(RECIPE, side, 2, 0, default_device()) for side in SIDES.values())
    assert judge(ours, theirs, math.inf)[0] == Status.PASSED
    # Other kernels ran.
    assert any(not each.equal(theirs.first_gradients[name]) for name, each in ours.first_gradients.items())
