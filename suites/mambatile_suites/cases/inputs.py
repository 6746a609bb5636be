"""A case's tensors, as keyword arguments for `mamba_chunk_scan_combined`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mambatile.ssd.problem import Shape
from mambatile_suites.cases.case import DTYPES, PUBLISHED, Case

Inputs = dict[str, Any]

# For each regime: the range of a head's typical step, and of its -A. Both are drawn log-uniformly.
REGIMES = {
    "slow": ((3e-4, 1e-1), (1e-2, 1.0)),
    "none": ((1e-2, 1.0), None),
    "fast": ((0.3, 2.0), (1.0, 16.0)),
    "extreme": ((1.0, 10.0), (50.0, 2000.0)),
}
ZERO_STEPS = 0.05  # the share of tokens whose step is exactly 0
LARGE_ELEMENTS = 2**22  # past this, draw on the device: faster, but other devices get other numbers
BIG = 2.0**9


def shape_of(case: Case) -> Shape:
    sizes = (case.batch, case.length, case.heads, case.groups, case.headdim, case.dstate)
    return Shape(*sizes, getattr(torch, DTYPES[case.dtype]), "z" in case.options, case.chunk_size)


class Draws:
    """Seeded random tensors. Each has a seed of its own, so that dropping one option leaves the rest unchanged."""

    def __init__(self, case: Case, device: torch.device) -> None:
        large = case.batch * case.length * case.heads * case.headdim > LARGE_ELEMENTS
        self._seed, self.device = case.seed, device if large or device.type == "meta" else torch.device("cpu")

    def normal(self, name: str, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=self._generator(name), device=self.device)

    def uniform(self, name: str, *sizes: int) -> Tensor:
        return torch.rand(sizes, generator=self._generator(name), device=self.device)

    def _generator(self, name: str) -> torch.Generator | None:
        if self.device.type == "meta":
            return None
        return torch.Generator(self.device).manual_seed(self._seed * 2**16 + int.from_bytes(name.encode()) % 65521)


def make_inputs(case: Case, device: torch.device | str) -> Inputs:
    device, options, dtype = torch.device(device), case.options, shape_of(case).dtype
    draws = Draws(case, device)
    tokens, head = (case.batch, case.length), (case.heads, case.headdim)
    small = dtype if "narrow" in options else torch.float32

    def activation(name: str, scale: float, *sizes: int) -> Tensor:
        values = draws.normal(name, *tokens, *sizes)
        # Signed values cancel, which shows more faults than the published recipe's mostly positive ones.
        values = silu(values, inplace=True) if case.decay == PUBLISHED else values
        return values.mul_(scale if "big" in options else 1).to(device, dtype)

    # With "big" and odd seeds x * B overflows in the state, and with even seeds C . B in the mixing weights.
    x_scale, c_scale = (BIG, BIG**-2 / 8) if case.seed % 2 else (BIG**-2 / 8, BIG)
    x = activation("x", x_scale, *head)
    B, C = activation("B", BIG, case.groups, case.dstate), activation("C", c_scale, case.groups, case.dstate)
    if "sliced" in options:
        x, B, C = _slices_of_one_projection(x, B, C)

    step, A = _steps_and_rates(case, draws)
    inputs: Inputs = {"x": x, "A": A.to(device), "B": B, "C": C, "chunk_size": case.chunk_size}
    if "limit" in options and device.type != "meta":
        ordered = step.flatten().sort().values
        inputs["dt_limit"] = (ordered[len(ordered) // 4].item(), ordered[len(ordered) * 3 // 4].item())
    if "softplus" in options:
        inputs["dt_softplus"] = True
        step = (step + torch.log(-torch.expm1(-step))).clamp(min=-30)
    if "bias" in options:
        bias = draws.normal("dt_bias", case.heads) * (1 if "softplus" in options else step.mean((0, 1)))
        inputs["dt_bias"], step = bias.to(device, small), step - bias
    inputs["dt"] = step.to(device, torch.float32 if "dt32" in options else dtype)
    if options & {"D", "Dp"}:
        inputs["D"] = draws.normal("D", *head[: 1 + ("Dp" in options)]).to(device, small)
    if "z" in options:
        inputs["z"] = draws.normal("z", *tokens, *head).to(device, dtype)
    if "init" in options:
        inputs["initial_states"] = draws.normal("initial", case.batch, *head, case.dstate).to(device, small)
    if "packed" in options:
        restarts = draws.uniform("seq_idx", *tokens) < 3 / max(case.length, 6)
        inputs["seq_idx"] = restarts.cumsum(1).to(device, torch.int32)
    return inputs | {"return_final_states": "nofinal" not in options}


def _steps_and_rates(case: Case, draws: Draws) -> tuple[Tensor, Tensor]:
    """The steps d that the call should arrive at, and A."""
    noise = draws.normal("dt", case.batch, case.length, case.heads)
    if case.decay == PUBLISHED:
        return softplus(noise), -(1 + 15 * draws.uniform("A", case.heads))

    def between(bounds: tuple[float, float] | None, position: Tensor) -> Tensor:
        return position * 0 if bounds is None else bounds[0] * torch.exp(position * math.log(bounds[1] / bounds[0]))

    names = list(REGIMES) if case.decay == "mixed" else [case.decay]
    regimes = [REGIMES[names[(head + case.seed) % len(names)]] for head in range(case.heads)]
    positions = draws.uniform("A", case.heads, 2)
    typical = torch.stack([between(steps, positions[head, 0]) for head, (steps, _) in enumerate(regimes)])
    rate = torch.stack([between(rates, positions[head, 1]) for head, (_, rates) in enumerate(regimes)])
    moving = draws.uniform("zero", *noise.shape) >= ZERO_STEPS
    return typical * torch.exp(noise / 2) * moving, -rate


def _slices_of_one_projection(*tensors: Tensor) -> list[Tensor]:
    flat = [tensor.flatten(2) for tensor in tensors]
    slices = torch.cat(flat, dim=2).split([tensor.shape[2] for tensor in flat], dim=2)
    return [part.unflatten(2, tensor.shape[2:]) for part, tensor in zip(slices, tensors, strict=True)]
