"""The tensors that pass between the fused backend's kernels."""

from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.ssd.packing import state_share
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.scaling import new_bounds
from mambatile.ssd.steps import LOG_DECAY, MARK
from mambatile.ssd.tiles import cdiv, hint, operand_dtype

L = 64  # tokens in a chunk: the fewest that fill Hopper's tensor cores


class Workspace(NamedTuple):
    chunks: int  # per batch row
    # [batch * chunk, head, 4, L]: g, d, weight, and the marks of packed sequences or else 2^g.
    # One TMA load brings all four, which is faster than loading them apart.
    tokens: Tensor
    # For each chunk in which sequences end, under the first one's number and by head: the state that enters it,
    # in the walk's orientation.
    entering: Tensor | None
    bounds: Tensor | None  # in float16, from `scaling`


def allocate(problem: ScanProblem, swap: bool) -> Workspace:
    x, shape = problem.x, problem.shape
    chunks = cdiv(shape.length, L)
    rows = shape.batch * chunks | 1  # never a size that 16 divides, for which cuTile would compile anew
    tokens = torch.empty(rows, shape.heads, 4, L, dtype=torch.float32, device=x.device)
    entering = None
    if problem.cu_seqlens is not None:
        state = (shape.headdim, shape.dstate) if swap else (shape.dstate, shape.headdim)
        entering = x.new_empty((len(problem.cu_seqlens) | 1, shape.heads, *state), dtype=operand_dtype(x.dtype))
    return Workspace(chunks, tokens, entering, new_bounds(x, rows, L, problem.seq_idx is not None))


def load_tokens(tokens: ct.Array, row: int, head: int, latency: int) -> ct.Tile:
    return ct.load(tokens, (row, head, 0, 0), (1, 1, 4, L), latency=hint(latency)).reshape((4, L))


def line(values: ct.Tile, index: int) -> ct.Tile:
    return ct.extract(values, (index, 0), (1, L)).reshape((L,))


def shares(values: ct.Tile, PACKED: bool) -> ct.Tile:
    """[L]: what is left, at each token, of the state that entered the chunk."""
    return state_share(line(values, LOG_DECAY), line(values, MARK)) if PACKED else line(values, MARK)


def carry_of(values: ct.Tile, PACKED: bool) -> ct.Tile:
    """[1, 1]: the last of the shares."""
    last = ct.extract(values, (MARK, L - 1), (1, 1))
    return state_share(ct.extract(values, (LOG_DECAY, L - 1), (1, 1)), last) if PACKED else last
