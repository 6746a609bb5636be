"""What the convolution should return, from the float64 reference. Its channels are judged a slab at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mambatile_reference.conv1d import convolution
from mambatile_suites.core.bounds import (
    BLOCK,
    KEPT,
    Compared,
    Expected,
    Judgement,
    judge_blocks,
    precision_of,
    unlike,
)
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.storage import tensors_of

OUT, FINAL, AXES = "The output", "The final states", ("row", "channel", "", "token")
SIGNED = ("x", "weight", "bias", "initial_states")


def shaped(tensor: Tensor) -> Tensor:
    """Return any argument or result with its channels along axis 1, as the bounds want it."""
    return tensor[:, :, None] if tensor.ndim == 3 else tensor.reshape(1, len(tensor), 1, -1)


def block_of(name: str, exact: Tensor, magnitude: Tensor, spread: Tensor, start: int = 0) -> Expected:
    one = exact.new_ones(())
    return Expected(name, AXES, shaped(exact), shaped(magnitude), shaped(spread), one, 0 * one, start)


def slope_of(sums: Tensor) -> Tensor:
    """Return the size of the two terms of silu's derivative."""
    return sums.sigmoid() * (1 + sums.abs() * (-sums).sigmoid())


def magnitude_of(sums: Tensor, terms: Tensor, has_silu: bool) -> Tensor:
    """Return the scale of an output's error, from its sum before the activation and that of the terms' sizes."""
    return slope_of(sums) * terms if has_silu else terms


def slabs(inputs: Inputs) -> Iterator[tuple[int, Inputs]]:
    """Yield each slab's first channel, and its inputs in float64."""
    x = inputs["x"]
    size = max(1, BLOCK // (len(x) * x.shape[2]))
    floating = {name: each for name, each in tensors_of(inputs).items() if each.is_floating_point()}
    for start in range(0, x.shape[1], size):
        part = {
            n: (e[:, start : start + size] if e.ndim == 3 else e[start : start + size]) for n, e in floating.items()
        }
        yield start, inputs | {name: each.double() for name, each in part.items()}


def before_activation(arguments: Inputs) -> tuple[Tensor, Tensor]:
    """Return the sums, and those of the terms' sizes."""
    linear: Inputs = arguments | {"activation": None, "return_final_states": False}
    return convolution(**linear), convolution(**linear | {n: linear[n].abs() for n in SIGNED if n in linear})


def kept_if_small(blocks: Iterator[Expected], x: Tensor) -> list[Expected] | None:
    return list(blocks) if x.numel() <= KEPT else None


class ConvExpectation:
    """The final states are copies, and must be exact."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._final = inputs, None
        self._kept = kept_if_small(self._blocks(), inputs["x"])
        if inputs.get("return_final_states"):
            x, width = inputs["x"], inputs["weight"].shape[1]
            last = convolution(**inputs | {"x": x[..., -width:]})[1]
            self._final = last.to(x.dtype).to(inputs["final_states_out" if "final_states_out" in inputs else "x"].dtype)

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        y, *written = result
        if self._final is not None:
            if not isinstance(y, tuple | list) or len(y) != 2:
                return Judgement(f"It returns {type(y).__name__}, not the output and the final states.")
            y, final = y
            for name, each in zip((FINAL, "final_states_out"), (final, *written), strict=False):
                if fault := unlike(name, each, self._final) or _differs(name, each, self._final):
                    return Judgement(fault)
        if fault := unlike(OUT, y, self._inputs["x"]):
            return Judgement(fault)
        blocks: Iterable[Expected] = self._kept or self._blocks()
        return judge_blocks(blocks, {OUT: Compared(shaped(y), precision_of(y.dtype, False))}, widen)[OUT]

    def _blocks(self) -> Iterator[Expected]:
        for start, slab in slabs(self._inputs):
            (sums, terms), has_silu = before_activation(slab), bool(slab.get("activation"))
            magnitude = magnitude_of(sums, terms, has_silu)
            yield block_of(OUT, torch.nn.functional.silu(sums) if has_silu else sums, magnitude, magnitude, start)


def _differs(name: str, actual: Tensor, expected: Tensor) -> str | None:
    count = int((actual != expected).sum())
    return f"{name} must be the row's last tokens, and {count} elements are not." if count else None
