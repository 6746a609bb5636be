"""`runtime.activations`, for one float32 in CuTe DSL."""

import math

from cutlass import Float32

from mambatile.runtime.cute.ptx import exp2, reciprocal, select

LOG2E = math.log2(math.e)


def softplus(value: Float32) -> Float32:
    small = exp2(select(value < 0, value, -value) * LOG2E)
    u = small * reciprocal(2.0 + small)
    s = u * u
    series = 2.0 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11 + s * (2 / 13))))))
    return select(value > 0, value, Float32(0)) + u * series


def sigmoid(value: Float32) -> Float32:
    return reciprocal(1.0 + exp2(value * -LOG2E))


def clamped(value: Float32, low: Float32, high: Float32) -> Float32:
    """Unlike min and max, this keeps a NaN."""
    return select(value < low, low, select(value > high, high, value))
