"""One persistent block for each SM, which waits for no other. It reads x, dy and both states once.

warps 0 to 2    `movers`   move tiles by TMA
warp 3          `steps`    finds ddt, and the chunk's part in dA, dD and the bias's gradient
two warpgroups  `heads`    each find dx, dB and dC for one half of a chunk's tokens
"""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64
from cutlass.cute import arch

from mambatile.runtime.cute import tma
from mambatile.runtime.cute.arrays import Array
from mambatile.ssd.backward.cute import block as blocks
from mambatile.ssd.backward.cute import movers
from mambatile.ssd.backward.cute.call import Arrays, Config, Mapped, P, Sizes
from mambatile.ssd.backward.cute.heads import find_gradients
from mambatile.ssd.backward.cute.steps import find_steps

MOVING, COMPUTING = 40, 232  # registers of a thread
# At its default of 5, ptxas schedules for more registers than it can then allocate, and serialises wgmma.
PTXAS_OPTIONS = "--register-usage-level=2"


def signature() -> tuple[Any, ...]:
    mapped, arrays = (tuple(tuple(Int64(0) for _ in Array._fields) for _ in each._fields) for each in (Mapped, Arrays))
    return mapped, arrays, tuple(Int32(0) for _ in Sizes._fields), Float32(0), Float32(0)


@cute.jit
def launch(
    mapped: Any, arrays: Any, sizes: Any, low: Float32, high: Float32, grid: Int32, stream: Any, config: Constexpr,
    watchdog: Constexpr,
) -> None:  # fmt: skip
    bound = hopper_gradients(_maps(config, mapped, Sizes(*sizes)), arrays, sizes, low, high, config, watchdog)
    bound.launch(grid=(grid, 1, 1), block=(3 * 128, 1, 1), stream=stream, min_blocks_per_mp=1)


@cute.kernel
def hopper_gradients(
    maps: Any, arrays: Any, sizes: Any, low: Float32, high: Float32, config: Constexpr, watchdog: Constexpr
) -> None:
    block = blocks.allocate(config, watchdog, _named(arrays), Sizes(*sizes))
    warp = arch.make_warp_uniform(arch.warp_idx())
    if arch.thread_idx()[0] == 0:
        blocks.initialise_barriers(block)
    arch.sync_threads()
    if warp < 4:
        arch.setmaxregister_decrease(MOVING)
        if warp == 0:
            movers.load_heads(block, Mapped(*maps))
        elif warp == 1:
            movers.load_states(block, Mapped(*maps))
        elif warp == 2:
            movers.load_groups_and_store(block, Mapped(*maps))
        else:
            find_steps(block, low, high)
    else:
        arch.setmaxregister_increase(COMPUTING)
        find_gradients(block, (warp >> 2) - 1)


def _named(arrays: Any) -> Arrays:
    return Arrays(*(Array(*each) for each in arrays))


def _maps(config: Config, mapped: Any, sizes: Sizes) -> tuple[Any, ...]:
    by_head = (sizes.length, sizes.headdim, sizes.heads, sizes.batch), P
    by_group = (sizes.length, sizes.dstate, sizes.groups, sizes.batch), config.dstate_tile
    of_states = (sizes.headdim, sizes.dstate, sizes.heads, sizes.batch * sizes.chunks), config.dstate_tile
    kinds, maps = (*[by_head] * 3, *[by_group] * 4, by_head, of_states, of_states), []
    for name, array, (shape, columns) in zip(Mapped._fields, (Array(*each) for each in mapped), kinds, strict=True):
        outer, row, head = tma.strides_of(array)
        layout = cute.make_layout(shape, stride=(row, 1, head, outer))
        maps.append(tma.tensor_map(array, BFloat16, layout, columns, stores=name == "dx"))
    return tuple(maps)
