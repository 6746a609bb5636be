"""The kernel that `doctor` tries: a tensor-core matmul, which takes every part of the toolchain to compile."""

import cuda.tile as ct
import torch

from mambatile.runtime.launch import Launch

SIZE = 64


@ct.kernel  # type: ignore[untyped-decorator]
def product(a: ct.Array, b: ct.Array, out: ct.Array) -> None:
    left, right = ct.load(a, (0, 0), (SIZE, SIZE)), ct.load(b, (0, 0), (SIZE, SIZE))
    ct.store(out, (0, 0), ct.mma(left, right, ct.zeros((SIZE, SIZE), dtype=ct.float32)))


def product_launch(device: torch.device) -> tuple[Launch, torch.Tensor]:
    """A launch, and what its last argument must then hold. Small whole numbers make the matmul exact."""
    a, b = torch.randint(-4, 5, (2, SIZE, SIZE), generator=torch.Generator().manual_seed(0))
    out = torch.full((SIZE, SIZE), torch.nan)
    return Launch(product, (1,), (a.half().to(device), b.half().to(device), out.to(device))), (a @ b).float()
