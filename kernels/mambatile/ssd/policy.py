"""The built-in configurations."""

from mambatile.runtime.launch import Gpu, gpu_of
from mambatile.ssd.problem import Problem, Shape
from mambatile.ssd.three_kernel import Config


def built_in(shape: Shape, gpu: Gpu) -> Config:
    return Config()


def configuration_for(problem: Problem) -> Config:
    return built_in(problem.shape, gpu_of(problem.x.device))
