"""Small kernels that stand in for ours in tests of the compile check. Workers import this file."""

import cuda.tile as ct
import torch

from mambatile.runtime.launch import Launch
from mambatile_suites.kernel_checks.compilation.targets import Row


@ct.kernel
def square(a, out):
    tile = ct.load(a, (0, 0), (64, 64))
    ct.store(out, (0, 0), ct.mma(tile, tile, ct.zeros((64, 64), dtype=ct.float32)))


@ct.kernel
def copy(a, out):
    ct.store(out, (0, 0), ct.load(a, (0, 0), (16, 16)).astype(ct.float32))


@ct.kernel
def crashing(a, out):
    pass


@ct.kernel
def hanging(a, out):
    pass


@ct.kernel
def garbled(a, out):
    pass


def launch_of(kernel):
    a, out = (torch.empty(256, 256, dtype=dtype, device="meta") for dtype in (torch.float16, torch.float32))
    return Launch(kernel, (1,), (a, out))


def without_tensor_cores(arch):
    return {Row(arch, "case", "square"): launch_of(copy)}


def troubled(arch):
    kernels = {"crashing": crashing, "garbled": garbled, "hanging": hanging, "sound": copy, "twin": copy}
    return {Row(arch, "case", name): launch_of(kernel) for name, kernel in kernels.items()}
