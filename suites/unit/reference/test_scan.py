"""The float64 scan against values worked out on paper."""

import math

import pytest
import torch

from mambatile_reference.scan import scan

HALVING = torch.tensor([-math.log(2)], dtype=torch.float64)


def tokens(*values):
    return torch.tensor(values, dtype=torch.float64).reshape(1, -1, 1, 1)


def run(x, dt, **options):
    ones = torch.ones_like(x)
    y, state = scan(x, dt[..., 0], HALVING, ones, ones, **options)
    return y.flatten().tolist(), state.item()


def test_the_state_halves_with_each_unit_of_step():
    y, state = run(tokens(8, 0, 1), tokens(1, 1, 2))
    assert y == pytest.approx([8, 4, 4 / 4 + 2 * 1])
    assert state == pytest.approx(3)


def test_the_bias_comes_before_the_softplus_and_the_limit_after_it():
    options = {"dt_bias": torch.tensor([-1.0]), "dt_softplus": True}
    assert run(tokens(1), tokens(1), **options)[0] == pytest.approx([math.log(2)])
    assert run(tokens(1), tokens(1), dt_limit=(0, 0.5), **options)[0] == pytest.approx([0.5])


def test_the_gate_multiplies_the_skip_term_too():
    y, _ = run(tokens(2), tokens(1), D=torch.tensor([3.0]), z=tokens(math.log(3)))
    assert y == pytest.approx([(2 + 3 * 2) * math.log(3) * 0.75])


@pytest.mark.parametrize(("labels", "wanted"), [([0, 0, 1], [9, 5.5, 1]), ([2, 2, 2], [1, 1.5, 1.75])])
def test_an_initial_state_belongs_to_sequence_zero(labels, wanted):
    options = {"initial_states": tokens(16), "seq_idx": torch.tensor([labels])}
    assert run(tokens(1, 1, 1), tokens(1, 1, 1), **options)[0] == pytest.approx(wanted)


def test_neighbouring_heads_share_a_group():
    B = torch.tensor([2.0, 5.0]).reshape(1, 1, 2, 1)
    y, _ = scan(torch.ones(1, 1, 4, 1), torch.ones(1, 1, 4), torch.zeros(4), B, B)
    assert y.flatten().tolist() == [4, 4, 25, 25]
