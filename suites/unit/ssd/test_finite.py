"""`finite`'s two kernels by themselves. The check spoils whole tokens, and so cannot tell if an element is missed."""

import math

import pytest
import torch
from serving import KERNEL_PLACES, on

pytest.importorskip("cuda.tile")

from mambatile.runtime import launch
from mambatile.ssd import finite
from mambatile.ssd.steps import LOG_DECAY, MARK, WEIGHT, Weighing

L, HEADS, GROUPS, HEADDIM, DSTATE = 64, 18, 3, 72, 200
PLAIN, LAST, FIRST = 0, 1, 2  # the second row's chunks: no sequence starts, or one does at that token
SPOILED = [  # the operand, the token, the head or the group, the channel, and the value
    ("x", LAST * L + 63, 0, 0, math.nan),
    ("x", LAST * L + 5, 3, 70, math.inf),
    ("x", FIRST * L + 1, 6, 33, -math.inf),
    ("x", FIRST * L + 9, 17, 1, math.nan),
    ("x", PLAIN * L + 9, 1, 1, math.nan),
    ("B", LAST * L, 0, 100, math.nan),
    ("B", FIRST * L + 7, 1, 199, math.inf),
    ("B", FIRST * L + 2, 2, 0, math.nan),
]


def weights(device):
    return torch.rand(2, HEADS, 3 * L, generator=torch.Generator().manual_seed(0)).to(device) < 0.5


def spoiled_and_cleared(spoiled, dtype, by_row, device):
    """Return x and B, their copies, and the tokens' values as [batch, head, value, token]."""
    operands = {"x": (HEADS, HEADDIM), "B": (GROUPS, DSTATE)}
    operands = {name: torch.ones(2, 3 * L, *sizes, dtype=dtype, device=device) for name, sizes in operands.items()}
    for name, *place, value in spoiled:
        operands[name][1, *place] = value
    marks = torch.zeros(2, 3, L, dtype=torch.int32, device=device)
    marks[1, LAST, -1] = marks[1, FIRST] = 1
    tokens = torch.ones(2, HEADS, 4, 3 * L, device=device)
    tokens[:, :, WEIGHT] = weights(device)
    tokens[:, 0, MARK] = marks.flatten(1)
    rows = tokens.unflatten(3, (3, L)).permute(0, 3, 1, 2, 4).flatten(0, 1)
    how = Weighing(rows if by_row else tokens, by_row, L, WEIGHT, False, True, None if by_row else marks.flatten(0, 1))
    launches, copies = finite.launches(*operands.values(), how, launch.gpu_of(device))
    launch.run(launches, device)
    return operands, copies, rows.unflatten(0, (2, 3)).permute(0, 2, 3, 1, 4).flatten(3) if by_row else tokens


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize(("dtype", "by_row"), [(torch.bfloat16, True), (torch.float32, False)])
@pytest.mark.parametrize("spoiled", [*([each] for each in SPOILED), SPOILED])
def test_one_element_marks_its_token_in_its_heads_and_is_cleared(spoiled, dtype, by_row, place):
    with on(place, multiprocessors=4) as device:
        operands, copies, tokens = spoiled_and_cleared(spoiled, dtype, by_row, device)
    token = torch.arange(3 * L, device=device)
    lost = {name: ~each.isfinite() & (token >= L)[:, None, None] for name, each in operands.items()}
    by_head = (lost["x"].any(3) | lost["B"].any(3).repeat_interleave(HEADS // GROUPS, 2)).mT
    assert torch.equal(tokens[:, :, LOG_DECAY].isnan(), by_head)
    assert torch.equal(tokens[:, :, WEIGHT].isnan(), by_head & weights(device))
    assert bool(copies.are_made) == bool(by_head.any())
    for name, copy in zip(operands, copies[:2] if copies.are_made else (), strict=False):
        torch.testing.assert_close(copy, operands[name].masked_fill(lost[name], 0), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize(
    ("dtype", "value", "left"),
    [(torch.float32, torch.finfo().max, 0.0), (torch.float32, 2.0**127, 2.0**127), (torch.float16, 65504.0, 65504.0)],
)
def test_a_finite_value_counts_as_lost_only_if_tf32_would_round_it_to_infinity(dtype, value, left, place):
    with on(place) as device:
        spoiled = [("x", FIRST * L, 0, 0, value), ("x", FIRST * L + 1, 1, 0, math.nan)]
        _, copies, tokens = spoiled_and_cleared(spoiled, dtype, False, device)
    assert (copies.x[1, FIRST * L, 0, 0], tokens[1, 0, LOG_DECAY, FIRST * L].isnan()) == (left, not left)


@pytest.mark.parametrize("place", KERNEL_PLACES)
@pytest.mark.parametrize("block", [0, 1, finite.ELEMENTS + 1])
def test_copies_are_made_whichever_block_found_something(block, place):
    with on(place, multiprocessors=1) as device:
        x, marks = torch.ones(3, 2, 3, 2, device=device), torch.ones(3, L, dtype=torch.int32, device=device)
        how = Weighing(torch.ones(3, 3, 4, L, device=device), False, L, WEIGHT, False, True, marks)
        (_, copying), copies = finite.launches(x, x, how, launch.gpu_of(device))
        found, given = marks.new_zeros(finite.ELEMENTS + 3), copying.arguments
        found[block] = found[-1] = 1  # the last is no block's
        arguments = (*given[:4], found, *copies, len(found) - 1, *given[-2:])
        launch.run([copying._replace(arguments=arguments)], device)
    assert copies.are_made == 1
    assert torch.equal(copies.x, x)
