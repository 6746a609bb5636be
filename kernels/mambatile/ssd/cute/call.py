"""The arguments of `hopper_walk`."""

from typing import Any, NamedTuple

from mambatile.runtime.cute.arrays import Array


class Arrays(NamedTuple):
    x: Array
    B: Array
    C: Array
    y: Array
    z: Array
    dt: Array
    A: Array
    D: Array
    dt_bias: Array
    seq_idx: Array
    sources: Array  # of states, by slot
    targets: Array
    items: Array  # the table of a call on requests
    flags: Array  # zeros: the counter of tickets, then a flag for each warp that walks
    links: Array  # of the chains


class Sizes(NamedTuple):
    batch: Any
    length: Any
    heads: Any
    groups: Any
    headdim: Any
    dstate: Any
    softplus: Any
    ahead: Any  # chunks by which the loader prefetches, or 0 for none
