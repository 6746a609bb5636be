"""What `hopper_gradients` is compiled for, its arguments, and its items."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mambatile.runtime.cute.arrays import Array

L = 128  # tokens of a chunk
T = P = 64  # tokens of a half of it, and channels of a tile
DSTATE_TILES = (64, 128)  # dB and dC of a wider state do not fit the registers


@dataclass(frozen=True)
class Config:
    dstate_tile: int


class Mapped(NamedTuple):
    """What TMA moves. In a packed row the copies are `finite`'s, and in another they are the operands again."""

    x: Any
    dy: Any
    dy_copy: Any
    B: Any
    B_copy: Any
    C: Any
    C_copy: Any
    dx: Any
    states: Any  # [batch * chunk, channel, head, column]
    dstates: Any


class Arrays(NamedTuple):
    tokens: Array
    marks: Array
    B_is_copied: Array
    C_is_copied: Array  # and dy
    dt: Array
    A: Array
    D: Array
    dt_bias: Array
    dB: Array  # [batch, token, run, dstate]
    dC: Array
    ddt: Array
    parts: Array


class Sizes(NamedTuple):
    batch: Any
    length: Any
    heads: Any
    groups: Any
    headdim: Any
    dstate: Any
    softplus: Any
    chunks: Any  # of one row
    splits: Any  # of a group's heads into runs
    blocks: Any


class Item(NamedTuple):
    """One chunk, and one run of a group's heads."""

    row: Any  # batch * chunks + chunk
    batch: Any
    token: Any  # its first
    run: Any
    group: Any
    first: Any  # head
    stop: Any


def count_items(sizes: Sizes) -> Any:
    return sizes.batch * sizes.chunks * sizes.groups * sizes.splits


def item_of(sizes: Sizes, number: Any) -> Item:
    runs, per_group = sizes.groups * sizes.splits, sizes.heads // sizes.groups
    row, run = number // runs, number % runs
    first, stop = (each * per_group // sizes.splits for each in (run, run + 1))
    return Item(row, row // sizes.chunks, row % sizes.chunks * L, run, run // sizes.splits, first, stop)
