"""NVIDIA's published cuTile kernels behind mamba_ssm's signature, and every use of TileGym's private parts."""

import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mambatile.runtime import toolchain
from mambatile.runtime.launch import Gpu
from mambatile.runtime.registration import needs_gradients
from mambatile.runtime.tuning.space import Configuration, Family, Parameters
from mambatile.ssd.problem import Shape
from mambatile.ssd.tuning.gradient_task import GradientTask
from mambatile.ssd.tuning.task import ScanTask
from mambatile_reference.peers.loading import bare_packages

# Its chunk is a tile size. Past the published 128, the chunk-by-chunk scores no longer fit in registers, so a
# model's chunk_size of 256 would only slow it down. Like ours, it gets to take chunk_size as a hint.
LARGEST_CHUNK = 128
SWAPPED_CHUNK = 64  # at which it runs another output kernel
BACKWARD_CHUNK = 64  # its default. That pass computes the states again, so it need not have the forward pass's chunk.
HINTS = ("occupancy", "num_ctas")


def forward(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    if z is not None or dt_bias is not None or dt_softplus or tuple(dt_limit) != (0.0, math.inf):
        raise NotImplementedError("TileGym has no z, dt_bias, dt_softplus or dt_limit.")
    if seq_idx is not None or return_varlen_states or (D is not None and D.ndim > 1):
        raise NotImplementedError("TileGym takes no packed sequences, and no D per channel.")
    if not x.is_cuda:
        raise NotImplementedError("TileGym needs a GPU.")
    batch, length, heads, headdim = x.shape
    _require(length, heads, headdim, B.shape[3], chunk_size)
    if D is None:
        D = x.new_zeros(heads, dtype=torch.float32)
    state = x.new_zeros(batch, heads, headdim, B.shape[3]) if initial_states is None else initial_states
    tensors = (x, A, B, C, D, dt, state.float())
    run = _kernels().mamba2_chunk_forward
    if needs_gradients(*tensors):
        _require_backward(headdim, B.shape[3])
        run = _WithBackward.apply
    result = run(*tensors, min(chunk_size, LARGEST_CHUNK))
    return result if return_final_states else result[0]


class _WithBackward(torch.autograd.Function):
    """TileGym has the two passes as separate functions, with their tensors in the same order."""

    tuned_chunk: int | None = None  # of the backward pass

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, ctx.chunk = arguments
        ctx.save_for_backward(*tensors)
        return _kernels().mamba2_chunk_forward(*arguments)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        dense = (each.contiguous() for each in cotangents)
        chunk = _WithBackward.tuned_chunk or ctx.chunk
        return *_kernels().mamba2_chunk_backward(*ctx.saved_tensors, *dense, chunk), None


@dataclass(frozen=True)
class TileGymSpace(ScanTask):
    """Its own search space, whole, read from its own generators."""

    name = "tilegym"

    def kind(self, shape: Shape) -> str:
        return f"{super().kind(shape)}-c{min(shape.chunk_size, LARGEST_CHUNK)}"

    def probe(self, shape: Shape) -> Shape:
        return super().probe(shape._replace(chunk_size=min(shape.chunk_size, LARGEST_CHUNK)))

    def families(self, shape: Shape, gpu: Gpu) -> list[Family]:
        if shape.gated:
            raise NotImplementedError("TileGym has no z.")
        _require(shape.length, shape.heads, shape.headdim, shape.dstate, shape.chunk_size)
        return [_candidates(shape.heads, shape.headdim, shape.dstate, min(shape.chunk_size, LARGEST_CHUNK))]

    def policy(self, shape: Shape, gpu: Gpu) -> None:
        return None

    def sources(self) -> list[Path]:
        return [Path(inspect.getfile(_kernels()))]

    @contextmanager
    def configured(self, configuration: Configuration) -> Iterator[Callable[..., Any]]:
        caches = {
            f"_{kernel.removesuffix('_swap')}_tune_cache": _Tuned(kernel, parameters)
            for kernel, parameters in configuration.items()
        }
        with mock.patch.multiple(_kernels(), **caches):  # type: ignore[call-overload]
            yield forward


@dataclass(frozen=True)
class TileGymGradientSpace(TileGymSpace, GradientTask):
    def families(self, shape: Shape, gpu: Gpu) -> list[Family]:
        [forward], module = super().families(shape, gpu), _kernels()
        headdim, dstate = shape.headdim, shape.dstate
        _require_backward(headdim, dstate)
        backward = {
            "bwd_pass_state": _listed(module._bwd_pass_state_autotune_configs(dstate, headdim)),
            "compute_dd_dcb_dx": _listed(module._compute_dd_dcb_dx_autotune_configs(dstate, headdim)),
            "compute_da_db_dc_ddt": _listed(module._compute_da_db_dc_ddt_autotune_configs(headdim, dstate)),
        }

        def at(chunk: int) -> Family:
            states = _candidates(shape.heads, headdim, dstate, chunk)["fwd_pass_state"]
            return forward | {"backward": [{"chunk": chunk}], "fwd_pass_state_dual": states} | backward

        chunks = {min(shape.chunk_size, most) for most in (BACKWARD_CHUNK, LARGEST_CHUNK)}
        return [at(chunk) for chunk in sorted(chunks)]

    @contextmanager
    def configured(self, configuration: Configuration) -> Iterator[Callable[..., Any]]:
        kernels = dict(configuration)
        chunk = kernels.pop("backward")["chunk"]
        with mock.patch.object(_WithBackward, "tuned_chunk", chunk), super().configured(kernels) as function:
            yield function


def untuned() -> AbstractContextManager[object]:
    """For checking numbers: it runs its first candidate, instead of searching for minutes."""
    return mock.patch.object(_kernels(), "is_autotune_disabled", return_value=True)


class _Tuned:
    """Stands in for a launcher's cache of winners, and has the same one for every shape."""

    def __init__(self, kernel: str, parameters: Parameters) -> None:
        hints = tuple((name, parameters[name]) for name in HINTS if name in parameters)
        self._winner = (SimpleNamespace(**parameters), _with_hints(kernel, hints))

    def __contains__(self, key: object) -> bool:
        return True

    def __getitem__(self, key: object) -> tuple[SimpleNamespace, Any]:
        return self._winner


@cache  # each result of replace_hints() compiles anew
def _with_hints(kernel: str, hints: tuple[tuple[str, int], ...]) -> Any:
    return getattr(_kernels(), f"{kernel.removesuffix('_dual')}_kernel").replace_hints(**dict(hints))


def _require(length: int, heads: int, headdim: int, dstate: int, chunk_size: int) -> None:
    chunk = min(chunk_size, LARGEST_CHUNK)
    if length % chunk:
        raise NotImplementedError(f"TileGym needs a length that its chunk of {chunk} divides.")
    tiles = (chunk, min(headdim, 64))
    if any(size & (size - 1) for size in tiles) or not all(_candidates(heads, headdim, dstate, chunk).values()):
        raise NotImplementedError(f"TileGym has no tiles for {heads} heads, headdim {headdim} and dstate {dstate}.")


def _require_backward(headdim: int, dstate: int) -> None:
    """That pass loads a partial sum for each tile of the state at once, and a load's size is a power of two."""
    if any(size & (size - 1) for size in (headdim, dstate)):
        raise NotImplementedError(
            f"TileGym's backward pass needs powers of two, not headdim {headdim} and dstate {dstate}."
        )


@cache
def _candidates(heads: int, headdim: int, dstate: int, chunk: int) -> Family:
    module = _kernels()
    out = "compute_out_swap" if chunk == SWAPPED_CHUNK else "compute_out"
    generators = {
        "chunk_cumsum": module._chunk_cumsum_autotune_configs(heads),
        "fwd_pass_state": module._fwd_pass_state_autotune_configs(dstate, headdim, chunk),
        out: getattr(module, f"_{out}_configs")(headdim, dstate),
    }
    return {kernel: _listed(configs) for kernel, configs in generators.items()}


def _listed(configs: Iterator[SimpleNamespace]) -> list[Parameters]:
    return [vars(config) for config in configs]


@cache
def _kernels() -> ModuleType:
    toolchain.apply_choice()  # so that it compiles with the same tileiras as our kernels
    # Its own __init__ files import Transformers and every other operator, need a GPU, and patch cuTile.
    with bare_packages("tilegym", "tilegym.ops", "tilegym.ops.cutile"):
        return importlib.import_module("tilegym.ops.cutile.mamba2")
