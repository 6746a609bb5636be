import math

import pytest
import torch

ct = pytest.importorskip("cuda.tile")

from mambatile.runtime import launch  # noqa: E402
from mambatile.runtime.activations import silu, softplus  # noqa: E402
from mambatile_reference import interpret  # noqa: E402

SIZE = 1024


@ct.kernel
def both(values, out):
    tile = ct.load(values, (0,), (SIZE,))
    ct.store(out, (0,), softplus(tile))
    ct.store(out, (1,), silu(tile))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_activations_keep_their_relative_accuracy_far_into_the_tails(device):
    values = torch.cat([torch.linspace(-30, 30, SIZE - 4), torch.tensor([-1e30, 1e30, math.inf, math.nan])]).to(device)
    with interpret():
        out = values.new_empty(2 * SIZE)
        launch.run([launch.Launch(both, (1,), (values, out))], values.device)
    exact = values.double()
    expected = torch.cat([torch.logaddexp(exact, torch.zeros_like(exact)), exact * exact.sigmoid()])
    torch.testing.assert_close(out.double(), expected, rtol=2e-6, atol=0, equal_nan=True)
