"""The `three-kernel` backend: the forward pass as it was published."""

from dataclasses import dataclass
from typing import Any, Self

from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd import chunk_cumsum, compute_out, finite, fwd_pass_state, sequence_states
from mambatile.ssd.chunk_cumsum import CumsumConfig
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.problem import Result, ScanProblem
from mambatile.ssd.steps import WEIGHT
from mambatile.ssd.workspace import Operands, allocate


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


def launches(problem: ScanProblem, result: Result, config: Config, gpu: Gpu) -> list[Launch]:
    work = allocate(problem, config.layout.chunk, config.layout.head_major, values=WEIGHT + 1)
    copying, copies = finite.launches(problem.x, problem.B, work.weighing(reverse=False), gpu)
    shape, operands = problem.shape, Operands.of(problem)._replace(copies=copies)
    states = fwd_pass_state.allocate(shape, operands, work, config.fwd_pass_state)
    three = [
        chunk_cumsum.launch(problem, work, config.chunk_cumsum),
        *copying,
        *fwd_pass_state.launches(problem, operands, work, states, result.final_states, config.fwd_pass_state),
        compute_out.launch(shape, operands, work, states, result.out, config.compute_out, gpu),
    ]
    if result.varlen_states is None or work.marks is None:
        return three
    tokens = work.tokens[0].unflatten(2, (work.chunks, work.chunk)).movedim(2, 0)
    chunks = sequence_states.Chunks(tokens, work.marks, states.values, states.units, by_chunk=True, transposed=False)
    return three + sequence_states.launches(problem, chunks, copies, result.varlen_states, gpu)
