"""The norm's `torch` backend: float32 PyTorch, on any device, with gradients."""

from torch import Tensor
from torch.nn.functional import silu

from mambatile.norm.problem import NormProblem


def forward(problem: NormProblem) -> Tensor:
    x, weight, bias, z, eps, _, norm_before_gate = problem
    width = problem.width
    if not width:
        return x.clone()

    def grouped(tensor: Tensor) -> Tensor:
        return tensor.float().reshape(*tensor.shape[:-1], tensor.shape[-1] // width, width)

    value = grouped(x) if z is None or norm_before_gate else grouped(x) * silu(grouped(z))
    y = value * (value.square().mean(-1, keepdim=True) + eps).rsqrt() * grouped(weight)
    if bias is not None:
        y = y + grouped(bias)
    if z is not None and norm_before_gate:
        y = y * silu(grouped(z))
    return y.flatten(-2).to(x.dtype).contiguous()
