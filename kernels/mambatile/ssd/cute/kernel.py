"""The Hopper kernel: one persistent block for each SM, whose warps are specialised.

warp 0        `scheduler`   posts the block's pieces
warp 1        `loader`      moves x, B, C, z and y by TMA
warps 2, 3    `decays`      turn dt into each token's decays and weights
warpgroup 1   `mix`         forms each chunk's mixing weights
the others    `walk`        each take one tile of 64 channels through the chunks, with its state in registers
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute import arch

from mambatile.runtime.cute.arrays import Array
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute.block import Block
from mambatile.ssd.cute.call import Arrays, Sizes
from mambatile.ssd.cute.config import Config, P
from mambatile.ssd.cute.decays import find_decays
from mambatile.ssd.cute.loader import Maps, load, tensor_map
from mambatile.ssd.cute.mix import mix
from mambatile.ssd.cute.schedule import Plan
from mambatile.ssd.cute.scheduler import schedule
from mambatile.ssd.cute.walk import walk


def signature() -> tuple[Any, ...]:
    arrays = tuple(tuple(Int64(0) for _ in Array._fields) for _ in Arrays._fields)
    sizes, plan = (tuple(Int32(0) for _ in each._fields) for each in (Sizes, Plan))
    return arrays, sizes, plan, Float32(0), Float32(0)


@cute.jit
def launch(
    arrays: Any, sizes: Any, plan: Any, low: Float32, high: Float32, grid: Int32, stream: Any, config: Constexpr,
    watchdog: Constexpr,
) -> None:  # fmt: skip
    bound = hopper_walk(_maps(config, _named(arrays), Sizes(*sizes)), arrays, sizes, plan, low, high, config, watchdog)
    bound.launch(grid=(grid, 1, 1), block=(128 * (2 + config.tiles), 1, 1), stream=stream, min_blocks_per_mp=1)


@cute.kernel
def hopper_walk(
    maps: Any, arrays: Any, sizes: Any, plan: Any, low: Float32, high: Float32, config: Constexpr, watchdog: Constexpr
) -> None:
    block = blocks.allocate(config, watchdog, _named(arrays), Sizes(*sizes))
    warp = arch.make_warp_uniform(arch.warp_idx())
    if arch.thread_idx()[0] == 0:
        blocks.initialise_barriers(block)
    arch.sync_threads()
    if const_expr(config.walk_comes_first):
        _roles_from_last(block, warp, maps, plan, low, high)
    else:
        _roles_from_first(block, warp, maps, plan, low, high)


@cute.jit
def _roles_from_first(block: Block, warp: Int32, maps: Any, plan: Any, low: Float32, high: Float32) -> None:
    feeding, mixing, walking = block.config.registers
    if warp < 4:
        arch.setmaxregister_decrease(feeding)
        if warp == 0:
            schedule(block, Plan(*plan))
        elif warp == 1:
            load(block, Maps(*maps))
        else:
            find_decays(block, warp - 2, low, high)
    elif warp < 8:
        arch.setmaxregister_decrease(mixing)
        mix(block, warp - 4)
    else:
        arch.setmaxregister_increase(walking)
        walk(block, (warp >> 2) - 2)


@cute.jit
def _roles_from_last(block: Block, warp: Int32, maps: Any, plan: Any, low: Float32, high: Float32) -> None:
    """The same roles. Their code lies in the order of these branches."""
    feeding, mixing, walking = block.config.registers
    if warp >= 8:
        arch.setmaxregister_increase(walking)
        walk(block, (warp >> 2) - 2)
    elif warp >= 4:
        arch.setmaxregister_decrease(mixing)
        mix(block, warp - 4)
    else:
        arch.setmaxregister_decrease(feeding)
        if warp >= 2:
            find_decays(block, warp - 2, low, high)
        elif warp == 1:
            load(block, Maps(*maps))
        else:
            schedule(block, Plan(*plan))


def _named(arrays: Any) -> Arrays:
    return Arrays(*(Array(*each) for each in arrays))


def _maps(config: Config, arrays: Arrays, sizes: Sizes) -> tuple[Any, ...]:
    by_head, by_group = (sizes, sizes.heads, sizes.headdim, P), (sizes, sizes.groups, sizes.dstate, config.dstate_tile)
    return (
        tensor_map(config, arrays.x, *by_head, False),
        tensor_map(config, arrays.B, *by_group, False),
        tensor_map(config, arrays.C, *by_group, False),
        tensor_map(config, arrays.y, *by_head, True),
        tensor_map(config, arrays.z, *by_head, False) if config.gated else None,
    )
