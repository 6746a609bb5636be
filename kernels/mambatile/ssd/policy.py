"""The built-in configurations: what runs where no tuning record matches.

Hopper's are the winners of a search on an H100, put as rules. The other targets' have only been compiled:
they are chosen to spill little and to keep the target's best tensor-core instruction.
"""

from functools import lru_cache
from itertools import product

import torch

from mambatile.runtime.launch import Gpu
from mambatile.ssd.chunk_cumsum import CumsumConfig
from mambatile.ssd.compute_out import OutConfig
from mambatile.ssd.fused import backend as fused
from mambatile.ssd.fused import policy as fused_policy
from mambatile.ssd.fused.segments import JOINS, Cuts
from mambatile.ssd.fused.workspace import L
from mambatile.ssd.fwd_pass_state import StateConfig
from mambatile.ssd.problem import Shape
from mambatile.ssd.three_kernel import Config, Layout
from mambatile.ssd.tiles import cdiv

AnyConfig = Config | fused.Config


@lru_cache(maxsize=4096)
def built_in(backend: str, shape: Shape, gpu: Gpu) -> AnyConfig:
    """`cutile` fuses only where that was measured to win: not where it takes several walks, and seldom with tf32."""
    if backend == "fused":
        return fused_policy.best(shape, gpu).config
    if backend == "cutile" and gpu.arch // 10 == 9 and shape.dtype != torch.float32 and shape.dstate <= 256:
        time, config = fused_policy.best(shape, gpu)
        if shape.dstate <= 128 or time < _three_kernel_time(shape, gpu):
            return config
    if backend == "cutile" and fused_policy.walkers(shape, gpu) == fused_policy.TF32 and _fills(shape, 128, gpu):
        return fused_policy.best(shape, gpu).config
    return three_kernels(shape, gpu)


def choices(shape: Shape, gpu: Gpu) -> list[AnyConfig]:
    """All that either backend may run for this dtype, headdim and dstate, at any batch, length and head count.

    The number of segments is no part of what is compiled. Three of them stand for any.
    """
    batches = range(1, cdiv(128 * gpu.multiprocessors, shape.dstate) + 2)  # up to more blocks than fit at once
    sizes = (shape._replace(batch=batch, heads=1, groups=1) for batch in batches)
    found: list[AnyConfig] = [three_kernels(each, gpu) for each in sizes]
    for walker, cuts in product(fused_policy.walkers(shape, gpu), (Cuts(), *(Cuts(3, join) for join in JOINS))):
        found.append(fused_policy.config_of(walker, cuts))
    return list(dict.fromkeys(found))


def time_on_hopper(shape: Shape, gpu: Gpu) -> float:
    """Return the microseconds that `cutile` is expected to take in 16 bits, for a dstate of up to 256."""
    time = fused_policy.best(shape, gpu).time
    return time if shape.dstate <= 128 else min(time, _three_kernel_time(shape, gpu))


def _three_kernel_time(shape: Shape, gpu: Gpu) -> float:
    """For dstate 256 on an H100, in the microseconds and chunks of `fused.policy`."""
    chunks = cdiv(shape.length, L)
    load = _state_columns(shape) // shape.dstate * chunks / gpu.multiprocessors
    return 17 + max(1.5 * load, 0.35 * chunks) + (2.5 if shape.gated else 2.0) * load


def three_kernels(shape: Shape, gpu: Gpu) -> Config:
    if gpu.arch // 10 == 9:
        return _hopper(shape, gpu)
    if gpu.arch // 10 in (10, 11):
        return _blackwell(shape, gpu)
    return _without_wide_tensor_cores(shape, gpu)


def _hopper(shape: Shape, gpu: Gpu) -> Config:
    if shape.dtype == torch.float32:
        state = StateConfig(dstate_tile=16, latency=3, occupancy=2)
        if shape.dstate > 64 and _fills(shape, 128, gpu):
            state = StateConfig(dstate_tile=128, swap=True, latency=2, warps=8)
        return Config(Layout(), CumsumConfig(heads=4), state, OutConfig(dstate_tile=128, persistent=True, warps=8))
    tile = _state_tile(shape, gpu)
    # Blocks that have an SM each can prefetch deeply. More than that overlap in pairs instead.
    alone = _state_columns(shape) // tile <= gpu.multiprocessors
    state = StateConfig(headdim_tile=tile, swap=True, latency=5 if alone else 3, occupancy=1 if alone else 2)
    if shape.dstate > 256:
        out = OutConfig(latency=3, occupancy=2)
    else:
        out = OutConfig(dstate_tile=128 if shape.dstate > 128 else 64, latency=3, persistent=True, warps=8)
    return Config(Layout(), CumsumConfig(heads=4), state, out)


def _blackwell(shape: Shape, gpu: Gpu) -> Config:
    """B200 and B300. As published, the operands are swapped, which puts the long axis on the tensor cores' columns."""
    state = StateConfig(headdim_tile=_state_tile(shape, gpu), swap=True, latency=4)
    return Config(fwd_pass_state=state, compute_out=OutConfig(swap=True, latency=4, persistent=True))


def _without_wide_tensor_cores(shape: Shape, gpu: Gpu) -> Config:
    """Ampere, Ada and the GeForce Blackwells, whose operands all pass through registers."""
    state = StateConfig(dstate_tile=min(32, _state_tile(shape, gpu)))
    return Config(Layout(chunk=64), fwd_pass_state=state, compute_out=OutConfig(dstate_tile=32))


def _state_tile(shape: Shape, gpu: Gpu) -> int:
    """The walk along the chunks is serial, so only narrower tiles can fill the GPU: the widest that nearly does."""
    return next((tile for tile in (64, 32) if _fills(shape, tile, gpu)), 16)


def _fills(shape: Shape, tile: int, gpu: Gpu) -> bool:
    """Whether nearly every SM gets a block, if each takes so many columns of a state."""
    return _state_columns(shape) // tile >= 0.9 * gpu.multiprocessors


def _state_columns(shape: Shape) -> int:
    """Of all states together, in columns of 64 elements."""
    return shape.batch * shape.heads * cdiv(shape.headdim, 64) * shape.dstate
