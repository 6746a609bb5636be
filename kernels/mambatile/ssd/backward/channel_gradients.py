"""The two gradients that need no matmul. One block takes T tokens and P channels of one head.

The gate's, with y the output before it:

    dz = dout * y * silu'(z)
    dy = dout * silu(z)

And, where D has a weight for each channel, its part of dD = sum over the tokens of dy * x.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.activations import sigmoid
from mambatile.runtime.launch import Launch
from mambatile.ssd.tiles import ZERO, Int, cdiv, fit

T = 32
OCCUPANCY = 4


def place_in(x: ct.Array, P: int) -> tuple[int, int, int, int]:
    p_tiles, heads, t_tiles = ct.cdiv(x.shape[3], P), x.shape[2], ct.cdiv(x.shape[1], T)
    row = ct.bid(0) // (p_tiles * heads)
    return row // t_tiles, row % t_tiles, ct.bid(0) // p_tiles % heads, ct.bid(0) % p_tiles


def read(array: ct.Array, place: tuple[int, int, int, int], P: int) -> ct.Tile:
    return ct.load(array, place, (1, T, 1, P), padding_mode=ZERO, allow_tma=False).astype(ct.float32)


@ct.kernel
def gate_gradients(dout: ct.Array, z: ct.Array, y_then_dy: ct.Array, dz: ct.Array, P: Int) -> None:
    place = place_in(z, P)
    douts, zs, ys = read(dout, place, P), read(z, place, P), read(y_then_dy, place, P)
    opened = douts * sigmoid(zs)
    ct.store(dz, place, (opened * ys * (1.0 + zs * sigmoid(-zs))).astype(dz.dtype), allow_tma=False)
    ct.store(y_then_dy, place, (opened * zs).astype(y_then_dy.dtype), allow_tma=False)


@ct.kernel
def skip_gradients(dy: ct.Array, x: ct.Array, parts: ct.Array, P: Int) -> None:
    place = place_in(x, P)
    ct.store(parts, place, ct.sum(read(dy, place, P) * read(x, place, P), axis=1, keepdims=True), allow_tma=False)


def gate_launch(dout: Tensor, z: Tensor, y_then_dy: Tensor, dz: Tensor) -> Launch:
    return _launch(gate_gradients, dout, z, y_then_dy, dz)


def allocate_skip_parts(x: Tensor) -> Tensor:
    """[batch, tile of tokens, head, headdim]"""
    return x.new_empty((len(x), cdiv(x.shape[1], T), *x.shape[2:]), dtype=torch.float32)


def skip_launch(dy: Tensor, x: Tensor, parts: Tensor) -> Launch:
    return _launch(skip_gradients, dy, x, parts)


def _launch(kernel: object, *arrays: Tensor) -> Launch:
    batch, length, heads, headdim = arrays[0].shape
    P = fit(64, headdim)
    return Launch(kernel, (batch * cdiv(length, T) * heads * cdiv(headdim, P),), (*arrays, P), OCCUPANCY)
