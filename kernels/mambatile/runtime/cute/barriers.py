"""A block's barriers. Each is a ring of mbarriers by a count, whatever the stages of the buffers that it guards."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from cutlass import Int32
from cutlass.cute import arch

from mambatile.runtime.cute import ptx


class Ring(NamedTuple):
    offset: int  # in the block's control bytes
    size: int


class Block(Protocol):
    @property
    def control(self) -> Int32: ...

    @property
    def watchdog(self) -> bool: ...


def initialise(block: Block, arrivals: Mapping[Ring, int]) -> None:
    for ring, count in arrivals.items():
        for index in range(ring.size):
            ptx.ptx(f"mbarrier.init.shared::cta.b64 [$0+{ring.offset + 8 * index}], {count};", block.control)
    arch.mbarrier_init_fence()


def barrier(block: Block, ring: Ring, count: Int32) -> Int32:
    return block.control + ring.offset + (count & (ring.size - 1)) * 8


def arrive(block: Block, ring: Ring, count: Int32) -> None:
    ptx.arrive(barrier(block, ring, count))


def wait(block: Block, ring: Ring, count: Int32) -> None:
    """A count just below zero has passed."""
    ptx.wait(barrier(block, ring, count), (count >> (ring.size.bit_length() - 1)) & 1, block.watchdog)
