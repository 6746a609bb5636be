"""The norm's backward kernels. With v as in the forward pass, and g = dy, times silu(z) if the gate comes last:

    n  = v * scale                                   scale = 1 / sqrt(mean(v^2) + eps)
    dv = scale * (g * weight - n * mean(g * weight * n))
    dweight = sum of g * n over the rows             dbias = sum of g

A block takes G groups of R rows at a time, in pieces of W channels, and writes its own part of the two sums. PyTorch
adds the parts, so every run gives the same bits. A block of `rms_norm_gradients` goes on to further rows, with its sums
in registers. `wide_rms_norm_gradients` is for groups that do not fit there.
"""

from typing import NamedTuple

import cuda.tile as ct
from torch import Tensor

from mambatile.norm.problem import NormProblem, Shape
from mambatile.norm.rms_norm import GATE_FIRST, GATE_LAST, UNGATED, Config, Index, first_piece, gate_of
from mambatile.runtime.activations import sigmoid
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import ABSENT, Bool, Int, columns, read, vector_size, write

Terms = tuple[ct.Tile, ct.Tile, ct.Tile, ct.Tile]
MOST_HELD = 8192  # channels


class Gradients(NamedTuple):
    """In the order of the arguments."""

    x: Tensor
    weight: Tensor  # (parts, groups, width) in float32
    bias: Tensor | None  # likewise
    z: Tensor | None


def gated(x: ct.Array, z: ct.Array, dy: ct.Array, at: Index, GATE: int, RAGGED: bool) -> Terms:
    """v, g, silu(z), and the derivative of the gated one of v and g by z."""
    v, g = read(x, at, RAGGED), read(dy, at, RAGGED)
    gate = slope = v  # not read without a gate
    if GATE != UNGATED:
        raw = read(z, at, RAGGED)
        opening = sigmoid(raw)
        gate = raw * opening
        slope = (opening + gate * (1.0 - opening)) * (v if GATE == GATE_FIRST else g)
    return v * gate if GATE == GATE_FIRST else v, g * gate if GATE == GATE_LAST else g, gate, slope


def means(
    squares: ct.Tile, products: ct.Tile, is_real: ct.Tile, eps: float, share: float, RAGGED: bool
) -> tuple[ct.Tile, ct.Tile]:
    """scale and mean(g * weight * n), from the terms of v^2 and g * weight * v."""
    scale = ct.rsqrt(ct.sum(squares, 2, keepdims=True) * share + eps)
    if RAGGED:  # with an eps of zero, a row past the end would bring NaN into the sums
        scale = ct.where(is_real, scale, 0.0)
    return scale, ct.sum(products, 2, keepdims=True) * share * scale


def write_piece(
    dx: ct.Array, dz: ct.Array, weight: ct.Array, bias: ct.Array, at: Index, own: Index, terms: Terms,
    scale: ct.Tile, along: ct.Tile, GATE: int, BIAS: bool, RAGGED: bool,
) -> tuple[ct.Tile, ct.Tile]:  # fmt: skip
    """Writes dx and dz. Returns the terms of dweight and dbias."""
    v, g, gate, slope = terms
    n, factor = v * scale, read(weight, own, RAGGED)
    dv = scale * (g * factor - n * along)
    write(dx, at, dv * gate if GATE == GATE_FIRST else dv, RAGGED)
    if GATE == GATE_FIRST:
        write(dz, at, dv * slope, RAGGED)
    if GATE == GATE_LAST:
        write(dz, at, (n * factor + (read(bias, own, RAGGED) if BIAS else 0.0)) * slope, RAGGED)
    return g * n, g


def write_sums(
    dweight: ct.Array, dbias: ct.Array, at: Index, terms: tuple[ct.Tile, ct.Tile], BIAS: bool, RAGGED: bool
) -> None:
    write(dweight, at, ct.sum(terms[0], 0, keepdims=True), RAGGED)
    if BIAS:
        write(dbias, at, ct.sum(terms[1], 0, keepdims=True), RAGGED)


@ct.kernel
def rms_norm_gradients(
    x: ct.Array, z: ct.Array, weight: ct.Array, bias: ct.Array, dy: ct.Array,
    dx: ct.Array, dz: ct.Array, dweight: ct.Array, dbias: ct.Array,
    eps: float, share: float, rows: int, per_row: int, PIECES: Int,
    R: Int, G: Int, W: Int, V: Int, GATE: Int, BIAS: Bool, SHARED: Bool, RAGGED: Bool,
) -> None:  # fmt: skip
    first, group, column = first_piece(per_row, R, G, W, V, True)
    owner, part, stride = 0 if SHARED else group, ct.bid(0) // per_row, dweight.shape[0] * R
    zeros = ct.zeros((R, G, W), ct.float32)
    sums: tuple[tuple[ct.Tile, ct.Tile], ...] = ()
    for _ in ct.static_iter(range(PIECES)):
        sums += ((zeros, zeros),)

    for turn in range(ct.cdiv(rows - part * R, stride)):
        row, squares, products = first + turn * stride, zeros, zeros
        held: tuple[Terms, ...] = ()
        for i in ct.static_iter(range(PIECES)):
            v, g, gate, slope = gated(x, z, dy, (row, group, column + i * W), GATE, RAGGED)
            squares, held = squares + v * v, held + ((v, g, gate, slope),)  # noqa: RUF005
            products = products + v * g * read(weight, (0, owner, column + i * W), RAGGED)
        scale, along = means(squares, products, row < rows, eps, share, RAGGED)

        added: tuple[tuple[ct.Tile, ct.Tile], ...] = ()
        for i in ct.static_iter(range(PIECES)):
            at, own = (row, group, column + i * W), (0, owner, column + i * W)
            of_weight, of_bias = write_piece(dx, dz, weight, bias, at, own, held[i], scale, along, GATE, BIAS, RAGGED)
            added += ((sums[i][0] + of_weight, sums[i][1] + of_bias),)
        sums = added

    for i in ct.static_iter(range(PIECES)):
        write_sums(dweight, dbias, (part, group, columns((1, G, W), V) + i * W), sums[i], BIAS, RAGGED)


@ct.kernel
def wide_rms_norm_gradients(
    x: ct.Array, z: ct.Array, weight: ct.Array, bias: ct.Array, dy: ct.Array,
    dx: ct.Array, dz: ct.Array, dweight: ct.Array, dbias: ct.Array,
    eps: float, share: float, rows: int, per_row: int, pieces: int,
    R: Int, G: Int, W: Int, V: Int, GATE: Int, BIAS: Bool, SHARED: Bool, RAGGED: Bool,
) -> None:  # fmt: skip
    row, group, column = first_piece(per_row, R, G, W, V, True)
    owner, part = 0 if SHARED else group, ct.bid(0) // per_row
    squares = products = ct.zeros((R, G, W), ct.float32)
    for i in range(pieces):
        v, g, _, _ = gated(x, z, dy, (row, group, column + i * W), GATE, RAGGED)
        squares = squares + v * v
        products = products + v * g * read(weight, (0, owner, column + i * W), RAGGED)
    scale, along = means(squares, products, row < rows, eps, share, RAGGED)

    for i in range(pieces):
        at, own = (row, group, column + i * W), (0, owner, column + i * W)
        terms = gated(x, z, dy, at, GATE, RAGGED)
        sums = write_piece(dx, dz, weight, bias, at, own, terms, scale, along, GATE, BIAS, RAGGED)
        write_sums(dweight, dbias, (part, group, columns((1, G, W), V) + i * W), sums, BIAS, RAGGED)


def launch(problem: NormProblem, dy: Tensor, found: Gradients, shape: Shape, config: Config) -> Launch:
    x, weight, bias, z, eps, _, _ = problem
    rows, groups, width = sizes = shape[:3]
    R, G, W = config.rows, config.groups, config.piece
    weight, bias = weight.view(1, -1, width), None if bias is None else bias.view(1, -1, width)
    x, dy, dx = x.reshape(sizes), dy.view(sizes), found.x.view(sizes)
    z, dz = None if z is None else z.reshape(sizes), None if found.z is None else found.z.view(sizes)
    arrays = [ABSENT if each is None else each for each in (x, z, weight, bias, dy, dx, dz, found.weight, found.bias)]
    per_row = -(-groups // G)
    numbers = (float(eps), 1 / width, rows, per_row, -(-width // W), R, G, W, vector_size(x, z, weight, bias))
    options = (gate_of(problem), bias is not None, weight.shape[1] == 1, bool(rows % R or groups % G or width % W))
    kernel = rms_norm_gradients if width <= MOST_HELD else wide_rms_norm_gradients
    grid = (len(found.weight) * per_row,)
    return Launch(kernel, grid, (*arrays, *numbers, *options), config.occupancy, config.warps)
