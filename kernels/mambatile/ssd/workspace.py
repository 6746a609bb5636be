"""What the three kernels read, and the tensors that pass between them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from mambatile.ssd.finite import Copies
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.steps import SHARE, WEIGHT, Weighing
from mambatile.ssd.tiles import cdiv


class Operands(NamedTuple):
    """The tensors in each role. The backward pass runs the same kernels in reverse, on others."""

    x: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    initial: Tensor | None
    reverse: bool = False
    copies: Copies | None = None  # of x and B, in a packed row

    @classmethod
    def of(cls, problem: ScanProblem) -> Self:
        return cls(problem.x, problem.B, problem.C, problem.D, problem.z, problem.initial_states)


class Workspace(NamedTuple):
    chunk: int
    chunks: int  # per batch row
    tokens: Tensor  # [batch, head, value, token], whole chunks: the first so many of the values that `steps` defines
    marks: Tensor | None  # [batch * chunk, token in the chunk], of packed sequences

    def weighing(self, reverse: bool, weighs_B: bool = False) -> Weighing:
        weights = SHARE if reverse else WEIGHT
        return Weighing(self.tokens, False, self.chunk, weights, weighs_B, self.marks is not None, self.marks)


def allocate(problem: ScanProblem, chunk: int, head_major: bool, values: int) -> Workspace:
    batch, length, heads = problem.shape[:3]
    device = problem.x.device
    chunks = cdiv(length, chunk)
    if head_major:
        tokens = torch.empty(batch, heads, values, chunks * chunk, dtype=torch.float32, device=device)
    else:
        tokens = torch.empty(batch, values, chunks * chunk, heads, dtype=torch.float32, device=device)
        tokens = tokens.permute(0, 3, 1, 2)
    marks = None if problem.seq_idx is None else torch.empty(batch * chunks, chunk, dtype=torch.int32, device=device)
    return Workspace(chunk, chunks, tokens, marks)


class States(NamedTuple):
    """What `fwd_pass_state` keeps of each chunk. In float16 it takes `scaling`'s bounds, and leaves each one's unit."""

    values: Tensor  # [batch * chunk, head, headdim, dstate]
    bounds: Tensor | None
    units: Tensor | None
