"""The links of a chain. Each is what one block's first item does to a state: S becomes decay * S + gain.

A link lies in global memory as it lay in the registers, so each thread reads what the same thread of an earlier block
wrote. It has a row for every four elements of the fragment, and one for the decay.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, range_constexpr

from mambatile.runtime.cute import ptx
from mambatile.runtime.cute.fragments import thread
from mambatile.ssd.cute.block import Block, field, flag_of
from mambatile.ssd.cute.config import LINK_ROW_BYTES


def store_link(block: Block, count: Int32, own: Int32, gain: Any, decay: Float32) -> None:
    address = _link(block, field(block, count, "flag"), own)
    for row in range(cute.size(gain) // 4):
        ptx.store_if(True, address + row * LINK_ROW_BYTES, *(gain[4 * row + i] for i in range(4)))
    ptx.store_if(True, address + cute.size(gain) // 4 * LINK_ROW_BYTES, decay)


@cute.jit
def add_earlier_links(block: Block, count: Int32, own: Int32, state: Any, decay: Float32) -> None:
    """Turn the block's own gain and decay into the true state. The earliest link holds a true state itself."""
    flag, rows = field(block, count, "flag"), cute.size(state) // 4
    for back in cutlass.range(field(block, count, "links"), unroll=1):
        ptx.wait_for_signals(flag_of(block, flag - 1 - back, own), 1, block.watchdog)
        address = _link(block, flag - 1 - back, own)
        for row in range_constexpr(rows):
            gain = ptx.load_global(address + row * LINK_ROW_BYTES, Float32, 4)
            for i in range_constexpr(4):
                state[4 * row + i] += decay * gain[i]
        decay *= ptx.load_global(address + rows * LINK_ROW_BYTES, Float32)


def _link(block: Block, number: Int32, own: Int32) -> Int64:
    config, offset = block.config, 16 * ptx.pinned(thread())
    return block.arrays.links.address + Int64((number * config.tiles + own) * config.link_bytes + offset)
