"""Shared memory, and single elements of an `Array`, whose dtype is known only at run time."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64

from mambatile.runtime.cute import ptx
from mambatile.runtime.cute.arrays import ABSENT, BFLOAT16, FLOAT16, FOUR_BYTES, Array


def shared_allocator() -> Any:
    return getattr(cutlass, "memory", cutlass.utils).SmemAllocator()  # CuTe DSL 4.8 moved it


def address_of(array: Array, *index: Any) -> Int64:
    offset = sum(Int64(place) * stride for place, stride in zip(index, array[2:], strict=False))
    return array.address + offset * itemsize(array)


def itemsize(array: Array) -> Int64:
    return ptx.select(array.kind < FOUR_BYTES, Int64(2), (array.kind - 2) * 4)


def load_bits(array: Array, address: Int64) -> Int32:
    """Start to load one float. An absent array's is zero."""
    text = (
        f".reg .pred wide, narrow; setp.eq.s32 wide, $2, {FOUR_BYTES}; setp.ne.and.s32 narrow, $2, 0, !wide; "
        "mov.b32 $0, 0; @wide ld.global.b32 $0, [$1]; @narrow ld.global.u16 $0, [$1];"
    )
    return ptx.ptx(text, address, Int32(array.kind), results=(Int32,))


def as_float(array: Array, bits: Int32) -> Float32:
    text = (
        ".reg .pred p; .reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, $1; "
        f"setp.eq.s32 p, $2, {BFLOAT16}; @p cvt.f32.bf16 $0, low; "
        f"setp.eq.s32 p, $2, {FLOAT16}; @p cvt.f32.f16 $0, low;"
    )
    return ptx.ptx(text, bits, Int32(array.kind), results=(Float32,), is_pure=True)


def load_float(array: Array, *index: Any) -> Float32:
    return as_float(array, load_bits(array, address_of(array, *index)))


def store_float(condition: Any, array: Array, value: Float32, *index: Any) -> None:
    text = (
        f".reg .pred p; .reg .b16 half; setp.eq.s32 p, $2, {FOUR_BYTES}; @p st.global.f32 [$0], $1; "
        f"setp.eq.s32 p, $2, {BFLOAT16}; cvt.rn.bf16.f32 half, $1; @p st.global.b16 [$0], half; "
        f"setp.eq.s32 p, $2, {FLOAT16}; cvt.rn.f16.f32 half, $1; @p st.global.b16 [$0], half;"
    )
    ptx.ptx(text, address_of(array, *index), value, ptx.select(condition, Int32(array.kind), Int32(ABSENT)))
