"""A user's own Triton kernels, written for a GPU: autotuned, with arithmetic in x's dtype and a typed loop counter."""

import torch
import triton
import triton.language as tl

from mambatile_suites.testing import supports


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 1024)], key=["width"])
@triton.jit
def _norm(x, weight, y, width, eps, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start.to(tl.int64) + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, columns < width, 0.0).to(tl.float32)
        squares += values * values
    if FLAW == "ptx":
        squares = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [squares], tl.float32, True, 1)
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        normal = (tl.load(x + row + columns, columns < width).to(tl.float32) * scale).to(y.dtype.element_ty)
        tl.store(
            y + row + columns, normal * tl.load(weight + columns, columns < width), columns < width - (FLAW == "short")
        )


def _launcher(flaw):
    @supports(groups=1, without=["z", "zlast", "bias", "sliced", "strided", "permuted", "cropped"])
    def norm(x, weight, bias, eps):
        y = torch.empty_like(x)
        with torch.cuda.device(x.device.index):
            _norm[(len(x),)](x, weight, y, x.shape[-1], eps, flaw)
        return y

    return norm


sound, short, with_ptx = map(_launcher, ("", "short", "ptx"))
