"""The `three-kernel` backend: the forward pass as it was published."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from mambatile.runtime import launch
from mambatile.ssd import chunk_cumsum, compute_out, fwd_pass_state
from mambatile.ssd.chunk_cumsum import CumsumConfig
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.problem import Problem, Result
from mambatile.ssd.workspace import Workspace, allocate

STRIDE_LIMIT = 2**31  # cuTile holds sizes and strides in 32 bits
PER_ROW = ("x", "dt", "B", "C", "z", "initial_states")


@dataclass(frozen=True)
class Layout:
    chunk: int = 128
    head_major: bool = True  # steps and decays as [batch, head, token], not [batch, token, head]

    def __post_init__(self) -> None:
        if self.chunk < fwd_pass_state.TAIL or self.chunk & (self.chunk - 1):
            raise ValueError(f"chunk is {self.chunk}; it must be a power of two, {fwd_pass_state.TAIL} or more.")


@dataclass(frozen=True)
class Config:
    """The defaults are plain tiles with no hint and no swap; `policy` holds what the search found."""

    layout: Layout = Layout()
    chunk_cumsum: CumsumConfig = CumsumConfig()
    fwd_pass_state: StateConfig = StateConfig()
    compute_out: OutConfig = OutConfig()

    @classmethod
    def from_dict(cls, parts: dict[str, dict[str, Any]]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(
            Layout(**parts["layout"]),
            CumsumConfig(**parts["chunk_cumsum"]),
            StateConfig(**parts["fwd_pass_state"]),
            OutConfig(**parts["compute_out"]),
        )


def forward(problem: Problem, config: Config) -> Result:
    tensors = {name: tensor for name in PER_ROW if (tensor := getattr(problem, name)) is not None}
    row_size = problem.x.numel() // len(problem.x)  # the output's batch stride
    if max(row_size, *(tensor.stride(0) for tensor in tensors.values())) >= STRIDE_LIMIT:
        return _row_by_row(problem, tensors, config)
    work = allocate(problem, config.layout.chunk, config.layout.head_major)
    _run(problem, work, config)
    return Result(work.out, work.final_states)


def _run(problem: Problem, work: Workspace, config: Config) -> None:
    device = problem.x.device
    launches = [
        chunk_cumsum.launch(problem, work, config.chunk_cumsum),
        fwd_pass_state.launch(problem, work, config.fwd_pass_state),
        compute_out.launch(problem, work, config.compute_out, launch.gpu_of(device)),
    ]
    launch.run(launches, device)


def _row_by_row(problem: Problem, tensors: dict[str, Tensor], config: Config) -> Result:
    """A batch of one never uses its batch stride, so each row can be given one that fits."""
    shape = problem.shape
    out = problem.x.new_empty(problem.x.shape)
    final = out.new_empty((shape.batch, shape.heads, shape.headdim, shape.dstate), dtype=torch.float32)
    for index in range(shape.batch):
        rows: dict[str, Any] = {name: _row(tensor, index) for name, tensor in tensors.items()}
        single = replace(problem, **rows)
        work = allocate(single, config.layout.chunk, config.layout.head_major)
        _run(single, work._replace(out=_row(out, index), final_states=_row(final, index)), config)
    return Result(out, final)


def _row(tensor: Tensor, index: int) -> Tensor:
    row = tensor[index]
    return row.as_strided((1, *row.shape), (row.stride(0), *row.stride()))
