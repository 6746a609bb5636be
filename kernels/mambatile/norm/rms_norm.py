"""The norm's forward kernels:

    v = x * silu(z)                                   if the gate comes first, else x
    y = v / sqrt(mean(v^2) + eps) * weight + bias     and times silu(z) if the gate comes last

One block takes G groups of R rows, in pieces of W channels: a tile's width must be a power of two, and 5120 in one
tile would pay for 8192. `rms_norm` keeps the pieces in registers, so every element crosses memory once.
`wide_rms_norm` is for groups that do not fit there, and reads them twice.
"""

from dataclasses import dataclass

import cuda.tile as ct
from torch import Tensor

from mambatile.norm.problem import NormProblem, Shape
from mambatile.runtime.activations import silu
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import ABSENT, Bool, Int, columns, read, vector_size, write

Index = tuple[ct.Tile, ct.Tile, ct.Tile]
UNGATED, GATE_FIRST, GATE_LAST = range(3)
MOST_HELD = 16384  # channels


@dataclass(frozen=True)
class Config:
    piece: int  # channels
    rows: int = 1  # per block
    groups: int = 1  # per block
    occupancy: int | None = None
    warps: int | None = None
    early: bool = False  # load the weights before the sum: one wait for memory fewer, and more instructions


def first_piece(per_row: int, R: int, G: int, W: int, V: int, SPLIT: bool) -> Index:
    down, across = (ct.bid(0) // per_row, ct.bid(0) % per_row) if SPLIT else (ct.bid(0), 0)
    row = down * R + ct.arange(R, dtype=ct.int32)[:, None, None]
    group = across * G + ct.arange(G, dtype=ct.int32)[None, :, None]
    return row, group, columns((R, G, W), V)


def terms(
    x: ct.Array, z: ct.Array, weight: ct.Array, bias: ct.Array, at: Index,
    GATE: int, BIAS: bool, SHARED: bool, RAGGED: bool,
) -> tuple[ct.Tile, ct.Tile, ct.Tile]:  # fmt: skip
    """v^2, and the a and b of y = a / sqrt(mean(v^2) + eps) + b. None of them has to wait for the mean."""
    own = (0, 0 if SHARED else at[1], at[2])
    value, factor = read(x, at, RAGGED), read(weight, own, RAGGED)
    offset = read(bias, own, RAGGED) if BIAS else 0.0
    if GATE == GATE_FIRST:
        value = value * silu(read(z, at, RAGGED))
    if GATE == GATE_LAST:
        gate = silu(read(z, at, RAGGED))
        factor, offset = factor * gate, offset * gate
    return value * value, value * factor, offset


@ct.kernel
def rms_norm(
    x: ct.Array, z: ct.Array, weight: ct.Array, bias: ct.Array, y: ct.Array, eps: float, share: float, per_row: int,
    R: Int, G: Int, W: Int, PIECES: Int, V: Int, SPLIT: Bool, GATE: Int, BIAS: Bool, SHARED: Bool, RAGGED: Bool,
    EARLY: Bool,
) -> None:  # fmt: skip
    row, group, column = first_piece(per_row, R, G, W, V, SPLIT)
    squares = ct.zeros((R, G, W), ct.float32)
    held: tuple[tuple[ct.Tile, ct.Tile], ...] = ()
    for i in ct.static_iter(range(PIECES)):
        square, a, b = terms(x, z, weight, bias, (row, group, column + i * W), GATE, BIAS, SHARED, RAGGED)
        if EARLY:  # changes no value, but the compiler delays every load that the sum does not depend on
            square = ct.maximum(square, -ct.abs(a))
        squares, held = squares + square, held + ((a, b),)  # noqa: RUF005
    scale = ct.rsqrt(ct.sum(squares, 2, keepdims=True) * share + eps)
    for i in ct.static_iter(range(PIECES)):
        a, b = held[i]
        write(y, (row, group, column + i * W), a * scale + b if BIAS else a * scale, RAGGED)


@ct.kernel
def wide_rms_norm(
    x: ct.Array, z: ct.Array, weight: ct.Array, bias: ct.Array, y: ct.Array, eps: float, share: float, per_row: int,
    R: Int, G: Int, W: Int, pieces: int, V: Int, SPLIT: Bool, GATE: Int, BIAS: Bool, SHARED: Bool, RAGGED: Bool,
) -> None:  # fmt: skip
    row, group, column = first_piece(per_row, R, G, W, V, SPLIT)
    squares = ct.zeros((R, G, W), ct.float32)
    for i in range(pieces):
        squares = squares + terms(x, z, weight, bias, (row, group, column + i * W), GATE, BIAS, SHARED, RAGGED)[0]
    scale = ct.rsqrt(ct.sum(squares, 2, keepdims=True) * share + eps)
    for i in range(pieces):
        _, a, b = terms(x, z, weight, bias, (row, group, column + i * W), GATE, BIAS, SHARED, RAGGED)
        write(y, (row, group, column + i * W), a * scale + b, RAGGED)


def gate_of(problem: NormProblem) -> int:
    return UNGATED if problem.z is None else GATE_LAST if problem.norm_before_gate else GATE_FIRST


def launch(problem: NormProblem, y: Tensor, shape: Shape, config: Config) -> Launch:
    x, weight, bias, z, eps, _, _ = problem
    rows, groups, width = sizes = shape[:3]
    R, G, W = config.rows, config.groups, config.piece
    weight, per_row = weight.view(1, -1, width), -(-groups // G)
    arrays = (
        x.reshape(sizes),
        ABSENT if z is None else z.reshape(sizes),
        weight,
        ABSENT if bias is None else bias.view(1, -1, width),
        y.view(sizes),
    )
    tiles = (R, G, W, -(-width // W), vector_size(x, z, weight, bias), per_row > 1)
    options = (gate_of(problem), bias is not None, weight.shape[1] == 1, bool(rows % R or groups % G or width % W))
    arguments = (*arrays, float(eps), 1 / width, per_row, *tiles, *options)
    kernel, early = (rms_norm, [config.early]) if width <= MOST_HELD else (wide_rms_norm, [])
    return Launch(kernel, (-(-rows // R) * per_row,), (*arguments, *early), config.occupancy, config.warps)
