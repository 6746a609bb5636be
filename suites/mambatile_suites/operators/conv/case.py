"""The cases of the convolution and of its gradients, and their inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from hypothesis import strategies as st
from torch import Tensor

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, GradientCase, NamedCase, described_mixes
from mambatile_suites.core.gradients import WANTED
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.operator import option_sets

MIXES: dict[str, tuple[str, ...]] = {
    "mixweight": ("weight",),
    "mixbias": ("bias",),
    "mixseq": ("seq_idx",),
    "mixinit": ("initial_states",),
    "mixout": ("final_states_out",),
}
PACKINGS, FINALS, LAYOUTS = ("packed", "padded"), ("final", "finalout"), ("sliced", "strided", "cropped")
SEQUENCE = 700  # tokens, on average, in a long packed row


@dataclass(frozen=True, kw_only=True)
class ConvCase(NamedCase):
    PREFIX = "conv"
    SIZES: ClassVar = {"b": "batch", "l": "length", "d": "dim", "w": "width"}
    OPTIONS: ClassVar = {
        "first": "the tokens are innermost, as in Mamba-1, and not the channels",
        "bias": "a bias",
        "silu": "the activation",
        "packed": "seq_idx, with sequences down to one token",
        "padded": "seq_idx, where every third sequence is padding",
        "init": "initial_states",
        "final": "return_final_states",
        "finalout": "that, and final_states_out",
        "weight32": "the weight and the bias in float32",
        **described_mixes(MIXES),
        "sliced": "x is a slice of a projection",
        "strided": "no tensor has a stride of 1",
        "cropped": "each tensor is a corner of a larger one",
        "misaligned": "no tensor starts at a multiple of 16 bytes",
    }
    EXCLUSIVE = ((*PACKINGS, *FINALS), LAYOUTS, tuple(MIXES))
    ARGUMENTS: ClassVar = {
        "bias": ("bias",),
        "activation": ("silu",),
        "seq_idx": PACKINGS,
        "initial_states": ("init",),
        "return_final_states": FINALS,
    }
    MIXES = MIXES
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned")}
    SCALE = "length"
    EXAMPLE = "conv-b4-l4096-d5376-bf16-bias-silu"

    batch: int
    length: int
    dim: int
    width: int = 4

    def with_other_scalars(self) -> Iterator[Self]:
        yield self.toggled("silu")
        if self.options.isdisjoint({*PACKINGS, "finalout"}):
            yield self.toggled("final")


def filter_of(case: ConvCase, draws: Draws, device: torch.device) -> Inputs:
    """Return the weight, the bias and the activation. The step's cases have the same fields and words for them."""
    dtype = torch.float32 if "weight32" in case.options else getattr(torch, DTYPES[case.dtype])
    inputs: Inputs = {"weight": placed("weight", draws.normal("weight", case.dim, case.width), case, device, dtype)}
    if "bias" in case.options:
        inputs["bias"] = placed("bias", draws.normal("bias", case.dim), case, device, dtype)
    if "silu" in case.options:
        inputs["activation"] = "swish" if case.seed % 2 else "silu"
    return inputs


def labels(draws: Draws, batch: int, length: int, is_padded: bool) -> Tensor:
    """Return a seq_idx. A short row is cut often, and a long one also has some cuts right after others."""
    chance = draws.uniform("cuts", batch, length)
    cuts = chance < max(1 / SEQUENCE, min(0.25, 4 / length))
    cuts |= cuts.roll(1, 1) & (draws.uniform("short", batch, length) < 0.3)
    cuts[:, 0] = False
    numbers = cuts.cumsum(1)
    return numbers.masked_fill(numbers % 3 == 1, -1) if is_padded else numbers


def _tokens(name: str, length: int, case: ConvCase, device: torch.device) -> Tensor:
    """Return (batch, dim, length) values, in the case's layout."""
    draws = Draws(case.seed, device, case.batch * case.dim * case.length)
    is_first, dtype = "first" in case.options, getattr(torch, DTYPES[case.dtype])
    values = draws.normal(name, case.batch, length, case.dim)
    tensor = placed(name, values.mT if is_first else values, case, device, dtype)
    if name == "x" and "sliced" in case.options:
        tensor = views.slices([tensor], "misaligned" in case.options, 2 * tensor.shape[2] + 16)[0]
    return tensor if is_first else tensor.mT


def make_inputs(case: ConvCase, device: torch.device) -> Inputs:
    options, draws = case.options, Draws(case.seed, device, case.batch * case.dim * case.length)
    inputs = {"x": _tokens("x", case.length, case, device), **filter_of(case, draws, device)}
    if not options.isdisjoint(PACKINGS):
        seq_idx = labels(draws, case.batch, case.length, "padded" in options)
        inputs["seq_idx"] = placed("seq_idx", seq_idx, case, device, torch.int32)
    if "init" in options:
        inputs["initial_states"] = _tokens("initial_states", case.width - 1, case, device)
    if not options.isdisjoint(FINALS):
        inputs["return_final_states"] = True
    if "finalout" in options:
        inputs["final_states_out"] = _tokens("final_states_out", case.width - 1, case, device)
    return inputs


@st.composite
def drawn(draw: st.DrawFn, kind: type[ConvCase] = ConvCase) -> ConvCase:
    is_long = draw(st.booleans())
    return kind(
        batch=draw(st.integers(1, 3)),
        length=draw(st.integers(1, 150) | st.sampled_from([64, 128]) if is_long else st.integers(1, 12)),
        dim=draw(st.integers(1, 24) if is_long else st.integers(1, 600) | st.sampled_from([256, 512])),
        width=draw(st.sampled_from([4, 4, 3, 2])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(kind)),
        seed=draw(st.integers(0, 99)),
    )


@dataclass(frozen=True, kw_only=True)
class ConvGradCase(GradientCase, ConvCase):
    PREFIX = "convgrad"
    DIFFERENTIABLE: ClassVar = {"x": (), "weight": (), "bias": ("bias",), "initial_states": ("init",)}
    EXAMPLE = "convgrad-b4-l4096-d5376-bf16-bias-silu"


def make_grad_inputs(case: ConvGradCase, device: torch.device) -> Inputs:
    inputs: Inputs = make_inputs(case, device) | {"dy": _tokens("dy", case.length, case, device), WANTED: case.wanted}
    if not case.options.isdisjoint(FINALS):
        inputs["dfinal"] = _tokens("dfinal", case.width - 1, case, device).to(inputs["x"].dtype)
        inputs["dfinal"] = inputs["dfinal"].to(inputs["final_states_out" if "finalout" in case.options else "x"].dtype)
    return inputs
