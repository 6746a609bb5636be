"""Combine: y[token] = the sum over its choices of weight * rows[place], in float32 and in the order of the choices."""

import cuda.tile as ct
from torch import Tensor

from moe.launching import Int, check_matrix, launch, next_power_of_2

FEW = 128  # tokens. So few are cut into narrow pieces, to reach more SMs.


def combine(rows: Tensor, places: Tensor, weights: Tensor, piece: int | None = None) -> Tensor:
    """Return the weighted sum of each token's rows, (tokens, hidden).

    Args:
        rows: (any number, hidden), as the experts have left them.
        places: (tokens, top), int32, from `dispatch`. A negative one is padding, and adds nothing.
        weights: (tokens, top).
        piece: the most channels that a block takes.
    """
    check_matrix("rows", rows)
    check_matrix("places", places, is_index=True)
    check_matrix("weights", weights)
    if weights.shape != places.shape:
        raise ValueError(f"weights is {tuple(weights.shape)}, and places is {tuple(places.shape)}.")
    (tokens, top), hidden = places.shape, rows.shape[1]
    y = rows.new_empty(tokens, hidden)
    width = min(piece or (512 if tokens <= FEW else 2048), next_power_of_2(hidden))
    pieces = -(-hidden // width)
    launch(weighted_sum, tokens * pieces, rows, places, weights, y, pieces, top, width)
    return y


@ct.kernel
def weighted_sum(
    rows: ct.Array, places: ct.Array, weights: ct.Array, y: ct.Array, PIECES: Int, TOP: Int, W: Int
) -> None:  # fmt: skip
    token, column = ct.bid(0) // PIECES, ct.bid(0) % PIECES * W + ct.arange(W, dtype=ct.int32)
    total = ct.zeros((W,), ct.float32)
    for choice in ct.static_iter(range(TOP)):
        place = ct.gather(places, (token, choice))
        # Padding's weight may be NaN. Its row is outside the array, where a gather reads zeros.
        weight = ct.where(place >= 0, ct.gather(weights, (token, choice)).astype(ct.float32), 0.0)
        total = total + weight * ct.gather(rows, (place, column)).astype(ct.float32)
    ct.scatter(y, (token, column), total.astype(y.dtype))
