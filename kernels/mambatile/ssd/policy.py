"""The built-in configurations."""

from mambatile.runtime.launch import Gpu
from mambatile.ssd.problem import Shape
from mambatile.ssd.three_kernel import Config


def built_in(shape: Shape, gpu: Gpu) -> Config:
    return Config()
