"""Tile helpers that the scan's kernels share, and the launchers' arithmetic on tile sizes."""

import math
from functools import cache
from typing import TypeAlias

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.activations import silu

Int: TypeAlias = ct.Constant[int]
Bool: TypeAlias = ct.Constant[bool]
ZERO = ct.PaddingMode.ZERO


@cache
def fit(tile: int, size: int) -> int:
    """The tile, shrunk to the power of two that covers `size`, but not below the tensor cores' 16."""
    return min(tile, max(16, 1 << (size - 1).bit_length()))


def cdiv(size: int, tile: int) -> int:
    """`ct.cdiv` for the host, where that one is slow."""
    return -(-size // tile)


def optional(array: Tensor | None) -> Tensor | int:
    """An array that is not read still needs a value, and a number is the cheapest to pass."""
    return 0 if array is None else array


def hint(latency: int) -> int | None:
    """A latency of 0 leaves the choice to the compiler."""
    return latency if latency > 0 else None


def rows(array: ct.Array, index: tuple[int, int, int, int], L: int, W: int, latency: int) -> ct.Tile:
    """[L, W] from a [batch, token, head or group, width] array, zero past its ends."""
    return ct.load(array, index, (1, L, 1, W), padding_mode=ZERO, latency=hint(latency)).reshape((L, W))


def per_token(array: ct.Array, index: tuple[int, int, int, int], L: int, latency: int) -> ct.Tile:
    """[L] from an array of values for each token, whose last axis holds whole chunks."""
    return ct.load(array, index, (1, 1, 1, L), latency=hint(latency)).reshape((L,))


def oriented(tile: ct.Tile, SWAP: bool) -> ct.Tile:
    """To or from the orientation in which a kernel with swapped operands holds its matmuls."""
    return tile.transpose() if SWAP else tile


def operand(tile: ct.Tile, like: ct.Array) -> ct.Tile:
    """Round for a tensor-core matmul. In float16, whatever may pass 65504 must be counted in its `scaling` unit."""
    return unbounded(tile, like) if like.dtype == ct.float32 else tile.astype(like.dtype)


def unbounded(tile: ct.Tile, like: ct.Array) -> ct.Tile:
    """As `operand`, for a matmul outside the loops that has no unit: float16 then takes tf32."""
    return tile.astype(ct.bfloat16) if like.dtype == ct.bfloat16 else tile.astype(ct.float32).astype(ct.tfloat32)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which to store what `unbounded` will round. bfloat16 has float32's range; float16 does not."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def exp2(tile: ct.Tile) -> ct.Tile:
    return ct.exp2(tile, flush_to_zero=True)


def exact(tile: ct.Tile) -> ct.Tile:
    """An input as a tensor-core operand. The 16-bit ones need no rounding."""
    return tile.astype(ct.tfloat32) if tile.dtype == ct.float32 else tile


def by_token(vector: ct.Tile, SWAP: bool) -> ct.Tile:
    """Lay a vector along the axis of the output tokens t."""
    return vector[None, :] if SWAP else vector[:, None]


def across(vector: ct.Tile, SWAP: bool) -> ct.Tile:
    """Lay a vector along the other axis: the source tokens s, or the channels."""
    return vector[:, None] if SWAP else vector[None, :]


def add_dots(total: ct.Tile, tokens: ct.Tile, others: ct.Tile, SWAP: bool) -> ct.Tile:
    """total[t, i] + tokens[t] . others[i]"""
    return ct.mma(others, tokens.transpose(), total) if SWAP else ct.mma(tokens, others.transpose(), total)


def reaches(sequence: ct.Tile | None, L: int, SWAP: bool) -> ct.Tile:
    """[t, s] = whether token s counts at token t: it is not later, and of the same sequence."""
    token = ct.arange(L, dtype=ct.int32)
    mask = by_token(token, SWAP) >= across(token, SWAP)
    return mask if sequence is None else mask & (by_token(sequence, SWAP) == across(sequence, SWAP))


def causal_decay(g: ct.Tile, mask: ct.Tile, SWAP: bool) -> ct.Tile:
    """[t, s] = the share of token s that is left at token t; zero outside the mask."""
    # Mask the exponent, not the result: above the diagonal it is positive and overflows.
    return exp2(ct.where(mask, by_token(g, SWAP) - across(g, SWAP), -math.inf))


def decayed(scores: ct.Tile, g: ct.Tile, mask: ct.Tile, PACKED: bool, SWAP: bool) -> ct.Tile:
    """A packed row's are masked by `kept`, once they have been multiplied by their steps."""
    return scores * (exp2(by_token(g, SWAP) - across(g, SWAP)) if PACKED else causal_decay(g, mask, SWAP))


def kept(mixing: ct.Tile, mask: ct.Tile, PACKED: bool) -> ct.Tile:
    """Another sequence's scores and steps may be NaN, and are selected away."""
    return ct.where(mask, mixing, 0.0) if PACKED else mixing


def skip_weights(D: ct.Array, head: int, p: int, P: int) -> ct.Tile:
    """[P], or [1] where a head has one for all its channels."""
    weights = (
        ct.load(D, (head, p), (1, P), padding_mode=ZERO).reshape((P,)) if D.ndim == 2 else ct.load(D, (head,), (1,))
    )
    return weights.astype(ct.float32)


def gated(out: ct.Tile, z: ct.Tile) -> ct.Tile:
    return out * silu(z.astype(ct.float32))


def state_at(array: ct.Array, index: tuple[int, int, int, int], P: int, N: int) -> ct.Tile:
    """As `state_tile`, in float32, for one that is read once: TMA would hold on to its shared memory."""
    tile = ct.load(array, index, (1, 1, P, N), padding_mode=ZERO, allow_tma=False)
    return tile.reshape((P, N)).astype(ct.float32)


def state_tile(array: ct.Array, index: tuple[int, int, int, int], P: int, N: int, latency: int = 0) -> ct.Tile:
    """[P, N] from an array of states, zero past its ends."""
    return ct.load(array, index, (1, 1, P, N), padding_mode=ZERO, latency=hint(latency)).reshape((P, N))
