"""The scan's tuning task: the inputs on which the tuner checks and times any implementation, ours or a peer's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mambatile.runtime import toolchain
from mambatile.runtime.backends import backend
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.ssd.problem import Shape

PROBE_CHUNKS = 16  # cuTile and Triton specialise on sizes that 16 divides, the number of chunks among them


@dataclass(frozen=True)
class ScanTask:
    """The half of a tuning `Space` that belongs to the operator."""

    def kind(self, shape: Shape) -> str:
        return shape.kind

    def compilers(self) -> dict[str, str]:
        return toolchain.cutile_builds()

    def searchable(self) -> Any:
        return self

    def probe(self, shape: Shape) -> Shape:
        period = PROBE_CHUNKS * max(128, shape.chunk_size)
        return shape._replace(batch=min(shape.batch, 2), length=min(shape.length, period + shape.length % period))

    def inputs(self, shape: Shape, device: torch.device) -> dict[str, Any]:
        generator = torch.Generator(device).manual_seed(0)
        tokens, head = (shape.batch, shape.length), (shape.heads, shape.headdim)

        def normal(*sizes: int, dtype: torch.dtype = shape.dtype) -> Tensor:
            return torch.randn(sizes, generator=generator, device=device, dtype=dtype)

        # A slow decay: a state lasts for one to thirty chunks, so a kernel that drops one is seen.
        dt = 0.02 * normal(*tokens, shape.heads).abs()
        return {
            "x": normal(*tokens, *head),
            "dt": dt,
            "A": -torch.logspace(-1.8, -0.3, shape.heads, device=device),
            "B": normal(*tokens, shape.groups, shape.dstate),
            "C": normal(*tokens, shape.groups, shape.dstate),
            "chunk_size": shape.chunk_size,
            "D": normal(shape.heads, dtype=torch.float32),
            "z": normal(*tokens, *head) if shape.gated else None,
            "initial_states": normal(shape.batch, *head, shape.dstate, dtype=torch.float32),
            "return_final_states": True,
        }

    def call(self, function: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        return function(**inputs)

    def expected(self, inputs: dict[str, Any]) -> Any:
        with backend("torch"):
            return mamba_chunk_scan_combined(**inputs)

    def fault(self, actual: Any, expected: Any) -> str | None:
        parts = zip(("the output", "the final state"), actual, expected, strict=True)
        return next(filter(None, (mismatch(*part, expected[0].dtype) for part in parts)), None)


def mismatch(name: str, got: Tensor, wanted: Tensor, dtype: torch.dtype, room: float = 1) -> str | None:
    """Return how a result of a call in this dtype differs from the expected one, as a whole or in some rows."""
    eps = room * (2.0**-7 if dtype == torch.bfloat16 else 2.0**-9)  # bfloat16's, or tf32's
    if got.shape != wanted.shape:
        return f"{name} has shape {tuple(got.shape)}"
    error, size = (torch.linalg.vector_norm(t, dim=-1, dtype=torch.float32) for t in (got - wanted, wanted))
    if not error.norm() <= 1.5 * eps * size.norm():
        return f"{name} has a relative error of {error.norm() / size.norm():.2g}"
    if not (error <= 4 * eps * (size + size.mean())).all():
        return f"{int((error > 4 * eps * (size + size.mean())).sum())} rows of {name} are off"
    return None
