"""The kernels that add up the backward pass's parts, on more of them than a small case has."""

import pytest
import torch
from serving import KERNEL_PLACES, on

from mambatile.runtime import launch


@pytest.mark.parametrize("place", KERNEL_PLACES)
def test_every_part_and_run_is_added(place):
    with on(place) as device:
        from mambatile.ssd.backward import totals

        parts, runs = (
            torch.randint(-9, 9, sizes, device=device).float() for sizes in ((1100, 3, 5), (2, 2, 19, 6, 200))
        )
        heads, groups = torch.empty(3, 5, device=device), torch.empty(2, 2, 19, 2, 200, device=device)
        launch.run([totals.of_heads(parts, *heads), totals.of_runs(*runs, *groups)], parts.device)
    assert heads.equal(parts.sum(0))
    assert groups.equal(runs.unflatten(3, (2, 3)).sum(4))
