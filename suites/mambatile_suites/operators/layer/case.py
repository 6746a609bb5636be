"""The cases of the layer and of its gradients, and their inputs. Its parts' own cases have the extreme values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from hypothesis import strategies as st
from torch import Tensor

from mambatile.ssd.problem import Shape
from mambatile_suites.core.case import DTYPES, GradientCase, NamedCase, described_mixes, ungrouped
from mambatile_suites.core.gradients import WANTED
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.operator import option_sets
from mambatile_suites.operators.conv.case import PACKINGS, labels

MIXES: dict[str, tuple[str, ...]] = {
    "mixweight": ("conv1d_weight",),
    "mixbias": ("conv1d_bias",),
    "mixdtbias": ("dt_bias",),
    "mixA": ("A",),
    "mixD": ("D",),
    "mixinit": ("initial_states",),
    "mixseq": ("seq_idx",),
    "mixnorm": ("rmsnorm_weight",),
}
NORMS, PROJECTIONS, LAYOUTS = ("norm", "normlast"), ("proj", "projbias"), ("strided", "cropped")
MLP = 24  # channels


@dataclass(frozen=True, kw_only=True)
class LayerCase(NamedCase):
    PREFIX = "layer"
    SIZES: ClassVar = {
        **{"b": "batch", "l": "length", "h": "heads", "g": "groups", "p": "headdim", "n": "dstate"},
        **{"w": "width", "c": "chunk_size"},
    }
    OPTIONS: ClassVar = {
        "norm": "a norm after the gate, as in Mamba-2",
        "normlast": "a norm before the gate",
        "proj": "the output projection, to half of the channels",
        "projbias": "that, with a bias",
        "mlp": "a gated MLP beside the scan",
        "nobias": "no conv1d_bias",
        "linear": "no activation",
        "Dp": "D per head and channel",
        "nohead": "that, and no headdim",
        "packed": "seq_idx, with sequences of about 700 tokens in a long row",
        "padded": "seq_idx, where every third sequence is padding",
        "init": "initial_states",
        "final": "return_final_states",
        "state16": "that, with a state_dtype of x's",
        "limit": "a dt_limit that clamps some steps",
        "bigeps": "an rmsnorm_eps of 0.25, not 1e-5",
        **described_mixes(MIXES),
        "strided": "no tensor has a stride of 1",
        "cropped": "each tensor is a corner of a larger one",
        "misaligned": "no tensor starts at a multiple of 16 bytes",
    }
    EXCLUSIVE = (NORMS, PROJECTIONS, ("Dp", "nohead"), PACKINGS, ("final", "state16"), LAYOUTS, tuple(MIXES))
    ARGUMENTS: ClassVar = {
        "rmsnorm_weight": NORMS,
        "outproj_weight": PROJECTIONS,
        "outproj_bias": ("projbias",),
        "seq_idx": PACKINGS,
        "initial_states": ("init",),
        "return_final_states": ("final", "state16"),
        "state_dtype": ("state16",),
        "dt_limit": ("limit",),
    }
    MIXES = MIXES
    KINDS: ClassVar = {"views": (*LAYOUTS, "misaligned")}
    HINTS = ("chunk_size",)
    SCALE = "length"
    EXAMPLE = "layer-b4-l4096-h80-n128-bf16-norm"

    batch: int
    length: int
    heads: int
    groups: int = 1
    headdim: int = 64
    dstate: int
    width: int = 4
    chunk_size: int = 256

    @property
    def scan_shape(self) -> Shape:
        sizes = (self.batch, self.length, self.heads, self.groups, self.headdim, self.dstate)
        return Shape(*sizes, getattr(torch, DTYPES[self.dtype]), self.options.isdisjoint(NORMS), self.chunk_size)

    def flaw(self) -> str | None:
        return super().flaw() or ungrouped(self.heads, self.groups)

    def with_other_scalars(self) -> Iterator[Self]:
        yield from (self.toggled(option) for option in ("linear", "limit", "bigeps"))
        yield self.but(chunk_size=64 if self.chunk_size != 64 else 128)
        for pair in (NORMS, ("Dp", "nohead"), ("final", "state16")):
            if not self.options.isdisjoint(pair):
                yield self.but(options=self.options.symmetric_difference(pair))
        if "state16" not in self.options:
            yield self.toggled("final")
        if self.groups > 1 and "init" not in self.options:
            yield self.but(groups=1, dstate=self.groups * self.dstate, options=self.options - {"final", "state16"})


def make_inputs(case: LayerCase, device: torch.device) -> Inputs:
    options, dtype, heads = case.options, getattr(torch, DTYPES[case.dtype]), case.heads
    dim, mlp = heads * case.headdim, MLP * ("mlp" in options)
    convolved = dim + 2 * case.groups * case.dstate
    sizes = (case.batch, case.length, 2 * mlp + dim + convolved + heads)
    draws = Draws(case.seed, device, sizes[0] * sizes[1] * sizes[2])

    def put(name: str, values: Tensor, kind: torch.dtype = dtype) -> Inputs:
        return {name: placed(name, values, case, device, kind)}

    def normal(name: str, scale: float, *shape: int, kind: torch.dtype = dtype) -> Inputs:
        return put(name, scale * draws.normal(name, *shape), kind)

    step, by_channel = 1e-3 * 300 ** draws.uniform("dt_bias", heads), not options.isdisjoint({"Dp", "nohead"})
    inputs = normal("zxbcdt", 1, *sizes) | normal("conv1d_weight", 0.5, convolved, case.width)
    inputs |= {"conv1d_bias": None} if "nobias" in options else normal("conv1d_bias", 0.5, convolved)
    inputs |= put("dt_bias", step.expm1().log(), torch.float32) | put(
        "A", -(16 ** draws.uniform("A", heads)), torch.float32
    )
    inputs |= normal("D", 1, heads, *[case.headdim] * by_channel, kind=torch.float32)
    inputs |= {
        "chunk_size": case.chunk_size,
        "ngroups": case.groups,
        "activation": None if "linear" in options else "silu",
    }
    inputs["headdim"] = None if "nohead" in options else case.headdim
    if not options.isdisjoint(NORMS):
        inputs |= normal("rmsnorm_weight", 1, dim)
        inputs |= {"norm_before_gate": "normlast" in options, "rmsnorm_eps": 0.25 if "bigeps" in options else 1e-5}
    if not options.isdisjoint(PROJECTIONS):
        inputs |= normal("outproj_weight", (mlp + dim) ** -0.5, max(1, dim // 2), mlp + dim)
    if "projbias" in options:
        inputs |= normal("outproj_bias", 1, max(1, dim // 2))
    if not options.isdisjoint(PACKINGS):
        inputs |= put("seq_idx", labels(draws, case.batch, case.length, "padded" in options), torch.int32)
    if "init" in options:
        inputs |= normal("initial_states", 1, case.batch, heads, case.headdim, case.dstate, kind=torch.float32)
    if options & {"final", "state16"}:
        inputs |= {"return_final_states": True} | ({"state_dtype": dtype} if "state16" in options else {})
    return inputs | ({"dt_limit": (0.004, 0.15)} if "limit" in options else {})


@st.composite
def drawn(draw: st.DrawFn, kind: type[LayerCase] = LayerCase) -> LayerCase:
    groups = draw(st.sampled_from([1, 1, 2]))
    return kind(
        batch=draw(st.integers(1, 2)),
        length=draw(st.integers(1, 80) | st.sampled_from([64, 130])),
        heads=groups * draw(st.integers(1, 4 // groups)),
        groups=groups,
        headdim=draw(st.integers(4, 40) | st.sampled_from([16, 64])),
        dstate=draw(st.integers(1, 40) | st.sampled_from([16, 64, 128])),
        width=draw(st.sampled_from([4, 4, 3, 2])),
        dtype=draw(st.sampled_from(list(DTYPES))),
        options=draw(option_sets(kind)),
        seed=draw(st.integers(0, 99)),
    )


@dataclass(frozen=True, kw_only=True)
class LayerGradCase(GradientCase, LayerCase):
    PREFIX = "layergrad"
    DIFFERENTIABLE: ClassVar = {
        **dict.fromkeys(("zxbcdt", "conv1d_weight", "conv1d_bias", "dt_bias", "A", "D"), ()),
        "initial_states": ("init",),
        "rmsnorm_weight": NORMS,
        "outproj_weight": PROJECTIONS,
        "outproj_bias": ("projbias",),
    }
    EXAMPLE = "layergrad-b4-l4096-h80-n128-bf16-norm"

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name in super().differentiable if name != "conv1d_bias" or "nobias" not in self.options)


def make_grad_inputs(case: LayerGradCase, device: torch.device) -> Inputs:
    inputs, dim = make_inputs(case, device), case.heads * case.headdim
    draws, dtype = Draws(case.seed, device, inputs["zxbcdt"].numel()), inputs["zxbcdt"].dtype
    channels = len(inputs["outproj_weight"]) if "outproj_weight" in inputs else dim + MLP * ("mlp" in case.options)
    inputs["dout"] = placed("dout", draws.normal("dout", case.batch, case.length, channels), case, device, dtype)
    if "return_final_states" in inputs:
        dfinal = draws.normal("dfinal", case.batch, case.heads, case.headdim, case.dstate)
        inputs["dfinal"] = dfinal.to(device, inputs.get("state_dtype", torch.float32))
    return inputs | {WANTED: case.wanted}
