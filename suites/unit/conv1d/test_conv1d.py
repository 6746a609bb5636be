"""What the convolution's cases do not say: values worked by hand, NaN between sequences, buffers, bad arguments."""

import math

import pytest
import torch
from serving import PLACES, on

from mambatile import causal_conv1d_fn, causal_conv1d_update
from mambatile_reference import conv1d as reference
from mambatile_reference.peers import CAUSAL_CONV1D, causal_conv1d
from mambatile_suites import testing

NAN = math.nan
WEIGHT = torch.tensor([[100.0, 10.0, 1.0]])


def normal(*sizes, device="cpu"):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes))).to(device)


def test_the_reference_gives_the_values_worked_by_hand():
    x, before = torch.tensor([[[1.0, 2, 3, 4, 5, 6]]]), torch.tensor([[[7.0, 8]]])
    y, final = reference.convolution(x, WEIGHT, None, None, before, True)
    assert (y.flatten().tolist(), final.flatten().tolist()) == ([781, 812, 123, 234, 345, 456], [5, 6])
    packed = reference.convolution(x, WEIGHT, torch.tensor([0.5]), torch.tensor([[3, 1, 3, 3, -1, 0]]), before)
    assert packed.flatten().tolist() == [781.5, 2.5, 3.5, 34.5, 0, 6.5]


@pytest.mark.parametrize(("ring", "outputs", "state"), [(None, [891, 912], [9, 1, 2]), ([4], [971, 712], [7, 1, 2])])
def test_the_steps_reference_gives_the_values_worked_by_hand(ring, outputs, state):
    cached = ring and torch.tensor(ring)
    y, pool = reference.update(torch.tensor([[[1.0, 2]]]), torch.tensor([[[7.0, 8, 9]]]), WEIGHT, None, None, cached)
    assert (y.flatten().tolist(), pool.flatten().tolist()) == (outputs, state)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("width", [1, 5, 7])
@pytest.mark.parametrize("channel_last", [False, True])
def test_any_width_sees_one_run_of_seq_idx(channel_last, width, place):
    with on(place) as device:
        x = normal(1, 19, 5, device=device).mT if channel_last else normal(1, 5, 19, device=device)
        leaves = [each.requires_grad_() for each in (x, normal(5, width, device=device), normal(5, device=device))]
        seq_idx, found = torch.tensor([[0, 1, 0, 0, -1, -1] + [2] * 13], device=device), []
        for function in (causal_conv1d_fn, reference.convolution):
            y = function(*leaves, seq_idx, activation="swish").float()
            found.append((y, *torch.autograd.grad(y, leaves, normal(1, 5, 19, device=device))))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize("label", [1, -1])
def test_nan_in_one_sequence_or_in_padding_changes_no_bit_of_another(label, channel_last, place):
    def run(filler):
        x, dy = (normal(1, 20, dim, device=device)[..., :8].mT for dim in (8, 9))
        x[..., 6:9] = dy[..., 6:9] = filler
        leaves = [
            (x if channel_last else x.contiguous()).requires_grad_(),
            normal(8, 4, device=device).requires_grad_(),
        ]
        y = causal_conv1d_fn(*leaves, None, seq_idx, activation="silu")
        dx, dweight = torch.autograd.grad(y, leaves, dy)
        others = (seq_idx[0] != label) | (label < 0)
        return y[..., others], dx[..., others], *[dweight] * (label < 0)

    with on(place) as device:
        seq_idx = torch.tensor([[0] * 6 + [label] * 3 + [2] * 11], device=device)
        torch.testing.assert_close(run(NAN), run(1.0), rtol=0, atol=0)


@pytest.mark.parametrize("place", PLACES)
def test_pieces_through_one_buffer_and_then_steps_give_the_whole_rows_output(place):
    with on(place) as device:
        x, weight, state = (
            normal(2, 14, 8, device=device).mT,
            normal(8, 4, device=device),
            torch.zeros(2, 8, 3, device=device),
        )
        pieces = [
            causal_conv1d_fn(each, weight, None, None, state, True, state) for each in x[..., :11].split([9, 2], 2)
        ]
        steps = [causal_conv1d_update(each, state, weight)[..., None] for each in x[..., 11:].unbind(2)]
    assert all(final is state for _, final in pieces)
    whole = torch.cat([*(y for y, _ in pieces), *steps], 2)
    torch.testing.assert_close(whole, reference.convolution(x, weight).float())


def test_a_buffer_for_the_final_states_joins_no_graph():
    x, buffer = normal(1, 2, 5).requires_grad_(), torch.empty(1, 2, 3)
    _, final = causal_conv1d_fn(x, normal(2, 4), return_final_states=True, final_states_out=buffer)
    assert torch.autograd.grad(final.sum(), x)[0][0, 0].tolist() == [0, 0, 1, 1, 1]
    assert not buffer.requires_grad


@pytest.mark.parametrize("place", PLACES)
def test_the_initial_states_belong_to_each_rows_own_first_sequence(place):
    with on(place) as device:
        x, weight, before = (normal(*sizes, device=device) for sizes in ((2, 3, 5), (3, 4), (2, 3, 3)))
        arguments = (x, weight, None, torch.tensor([[0] * 5, [7] * 5], device=device), before)
        torch.testing.assert_close(causal_conv1d_fn(*arguments), reference.convolution(*arguments).float())


@pytest.mark.parametrize("place", PLACES)
def test_the_weights_gradient_adds_up_every_row_of_a_large_batch(place):
    with on(place) as device:
        x, weight = normal(140, 2, 1, device=device), normal(2, 2, device=device).requires_grad_()
        [found] = torch.autograd.grad(causal_conv1d_fn(x, weight).sum(), weight)
    torch.testing.assert_close(found[:, 1], x.sum((0, 2)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("ring", [None, [2**33 + 1, 2]])
@pytest.mark.parametrize(("tokens", "kept"), [((), 7), ((), 11), ((2,), 7), ((3,), 11)])
def test_a_state_longer_than_the_filter_keeps_all_its_tokens(tokens, kept, ring, place):
    with on(place) as device:
        x, state, weight = (normal(*sizes, device=device) for sizes in ((2, 3, *tokens), (2, 3, kept), (3, 3)))
        arguments = (x, state, weight, None, None, ring and torch.tensor(ring, device=device))
        exact = [each.float() for each in reference.update(*arguments)]
        torch.testing.assert_close([causal_conv1d_update(*arguments), state], exact)


@pytest.mark.parametrize("place", PLACES)
def test_an_index_outside_the_pool_changes_no_slot(place):
    with on(place) as device:
        pool, indices = normal(2, 3, 4, device=device), torch.tensor([-1, 2], device=device)
        y = causal_conv1d_update(
            normal(2, 3, device=device), pool, normal(3, 4, device=device), conv_state_indices=indices
        )
    torch.testing.assert_close(y.cpu(), torch.tensor([[0.0] * 3, [NAN] * 3]), equal_nan=True)
    assert pool.equal(normal(2, 3, 4, device=device))


@pytest.mark.parametrize("place", PLACES)
def test_a_row_of_no_tokens_keeps_its_states(place):
    with on(place) as device:
        x, weight, states = (normal(*sizes, device=device) for sizes in ((2, 3, 0), (3, 4), (2, 3, 3)))
        y, final = causal_conv1d_fn(x, weight, initial_states=states, return_final_states=True)
        assert y.shape == causal_conv1d_update(x, states, weight).shape == x.shape
    assert final.equal(states)
    assert states.equal(normal(2, 3, 3, device=device))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(3, 5)}, ValueError, r"x has shape \(3, 5\); it must be \(batch, dim, length\)"),
        ({"x": torch.ones(2, 3, 5).double()}, TypeError, "x has dtype torch.float64"),
        ({"weight": torch.ones(3, 1, 4)}, ValueError, r"weight has shape \(3, 1, 4\)"),
        ({"weight": torch.ones(3, 0)}, ValueError, "its width must be 1 or more"),
        ({"bias": torch.ones(2)}, ValueError, r"bias has shape \(2,\); it must be \(dim=3\)"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"seq_idx": torch.zeros(2, 5)}, TypeError, "seq_idx has dtype torch.float32"),
        ({"seq_idx": torch.zeros(2, 5).int(), "return_final_states": True}, ValueError, "no one final state"),
        ({"initial_states": torch.ones(2, 3, 4)}, ValueError, "width - 1=3"),
        ({"return_final_states": True, "final_states_out": torch.ones(1, 3, 3)}, ValueError, "final_states_out has"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d_fn(**{"x": torch.ones(2, 3, 5), "weight": torch.ones(3, 4)} | changes)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (torch.ones(2, 3, 2), "conv_state holds 2 tokens, and a weight of width 4 needs 3"),
        (torch.ones(1, 3, 4), "conv_state has 1 slots, but x has batch 2"),
        (torch.ones(1, 3, 4).expand(2, 3, 4), "conv_state is an expanded view"),
    ],
)
def test_a_wrong_state_is_named(state, message):
    with pytest.raises(ValueError, match=message):
        causal_conv1d_update(torch.ones(2, 3), state, torch.ones(3, 4))


def without(argument):
    return lambda **inputs: causal_conv1d_fn(**inputs | {argument: None})


@pytest.mark.parametrize(
    ("function", "case", "message"),
    [
        (without("seq_idx"), "conv-b1-l30-d8-bf16-packed", "The output is wrong"),
        (without("initial_states"), "conv-b1-l900-d8-bf16-silu-init", "The output is wrong"),
        (without("final_states_out"), "conv-b1-l9-d8-bf16-finalout", "final_states_out must be the row's last"),
        (lambda x, weight: causal_conv1d_fn(x, weight.bfloat16()), "conv-b1-l90-d8-fp16", "The output is wrong"),
        (lambda x, weight: causal_conv1d_fn(x + 0.03 * (x - x.detach()), weight), "convgrad-b1-l90-d8-bf16", "of x"),
    ],
)
def test_the_check_catches_a_planted_fault(function, case, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_equivalent(function, case)


@pytest.mark.skipif(bool(CAUSAL_CONV1D.absence()), reason="needs causal-conv1d")
@pytest.mark.parametrize("ours", [causal_conv1d_fn, causal_conv1d_update])
def test_the_signatures_are_causal_conv1ds(ours):
    theirs = causal_conv1d.original(ours.__name__)
    assert ours.__defaults__ == theirs.__defaults__
    assert (
        ours.__code__.co_varnames[: ours.__code__.co_argcount]
        == theirs.__code__.co_varnames[: theirs.__code__.co_argcount]
    )
