"""Tile helpers that the scan's kernels share, and the launchers' arithmetic on tile sizes."""

import math
from typing import TypeAlias

import cuda.tile as ct

Int: TypeAlias = ct.Constant[int]
Bool: TypeAlias = ct.Constant[bool]
LOG2E = math.log2(math.e)
ZERO = ct.PaddingMode.ZERO


def fit(tile: int, size: int) -> int:
    """The tile, shrunk to the power of two that covers `size`, but not below the tensor cores' 16."""
    return min(tile, max(16, 1 << (size - 1).bit_length()))


def hint(latency: int) -> int | None:
    """A latency of 0 leaves the choice to the compiler."""
    return latency if latency > 0 else None


def rows(array: ct.Array, index: tuple[int, int, int, int], L: int, W: int, latency: int) -> ct.Tile:
    """[L, W] from a [batch, token, head or group, width] array, zero past its ends."""
    return ct.load(array, index, (1, L, 1, W), padding_mode=ZERO, latency=hint(latency)).reshape((L, W))


def per_token(array: ct.Array, index: tuple[int, int, int], L: int, latency: int) -> ct.Tile:
    """[L] from one of the [batch, head, token] arrays, which hold whole chunks."""
    return ct.load(array, index, (1, 1, L), latency=hint(latency)).reshape((L,))


def oriented(tile: ct.Tile, SWAP: bool) -> ct.Tile:
    """To or from the orientation in which a kernel with swapped operands holds its products."""
    return tile.transpose() if SWAP else tile


def operand(tile: ct.Tile, like: ct.Array) -> ct.Tile:
    """Round for a tensor-core product. In float16 a state or a weight may pass 65504, so that takes tf32."""
    return tile.astype(ct.bfloat16) if like.dtype == ct.bfloat16 else tile.astype(ct.float32).astype(ct.tfloat32)


def exp2(tile: ct.Tile) -> ct.Tile:
    return ct.exp2(tile, flush_to_zero=True)
