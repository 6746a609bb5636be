"""The cases of the gradients that every run has, and what a run of them is to reach."""

from collections.abc import Callable

from mambatile_suites.operators.scan.fixed import FEATURES as SCAN_FEATURES
from mambatile_suites.operators.scan.grad_case import GradCase


def _parsed(*names: str) -> list[GradCase]:
    return [GradCase.parse(f"grad-{name}") for name in names]


# One shape for all of these, so that a GPU compiles few kernels anew.
ALONE = ("D", "Dp", "z", "bias", "softplus", "limit", "init", "packed", "nofinal", "outonly", "stateonly")

FIXED = _parsed(
    "b2-l150-h2-p16-n16-c64-fp16-slow-s1",
    *(f"b1-l150-h2-p16-n16-c64-fp16-slow-{option}-s{seed}" for seed, option in enumerate(ALONE)),
    # Everything together.
    "b2-l300-h4-g2-p80-n48-c256-bf16-slow-Dp-z-bias-softplus-limit-init-sliced-s1",
    "b2-l140-h6-g2-p24-n20-c64-fp32-slow-D-z-bias-softplus-limit-init-proj-packed-s2",
    "b2-l131-h6-g3-p5-n3-c48-fp16-mixed-Dp-z-bias-floor-init-dt32-narrow-strided-packed-int64-s3",
    # The shapes that the policies were tuned for.
    "b1-l384-h2-n128-bf16-slow-D-init",
    "b1-l256-h4-n64-bf16-D-init-s1",
    # Lengths around the edges of chunks of 64 and 128, and many chunks.
    "b2-l1-h3-p24-n20-fp32-slow-D-z-bias-init-s1",
    "b1-l2-h3-p24-n20-fp32-fast-D-z-bias-init-s2",
    "b1-l383-h2-p8-n8-fp16-slow-bias-init-s3",
    "b1-l385-h2-p8-n8-fp16-none-bias-init",
    "b1-l448-h1-p8-n8-fp32-slow-softplus-cap-init-stateonly-s1",
    "b1-l1100-h1-p16-n16-c16-fp16-none-bias-init-s1",
    "b1-l600-h1-p16-n16-c512-fp32-slow-init-s2",
    # Sizes past a tile, and groups whose heads are split between blocks.
    "b1-l140-h1-p136-n264-c100-fp16-slow-Dp-z-init-s1",
    "b1-l130-h2-p72-n136-c64-bf16-slow-D-bias-init-packed-at70-s2",
    "b1-l20-h2-p264-n4-c16-fp32-slow-D-z-s3",
    "b1-l70-h34-g2-p4-n4-c24-fp16-slow-D-bias-init-s2",
    "b1-l20-h67-p2-n3-c8-fp32-slow-D-bias-s1",
    "b9-l12-h4-g2-p2-n2-c8-fp32-mixed-D-bias-init",
    # Steps, decays and zeros.
    "b1-l150-h4-p8-n8-c64-bf16-slow-bias-softplus-s2",
    "b1-l150-h4-p4-n4-c64-fp16-fast-D-bias-softplus-s1",
    "b1-l150-h4-p8-n8-c64-fp32-none-z-bias-softplus-spikes-s1",
    "b1-l60-h4-p8-n8-c32-fp16-none-bias-softplus-longsteps-s2",
    "b1-l520-h1-p8-n8-c64-fp32-slow-bias-init-idle-negative-s2",
    "b1-l200-h4-p8-n8-c64-fp32-mixed-bias-softplus-init-idle",
    "b1-l150-h2-p8-n8-c64-fp32-extreme-init-spikes-s1",
    "b1-l200-h2-p8-n8-c64-fp32-fast-init-sparse-stateonly-s3",
    "b1-l300-h2-p8-n8-c64-fp32-slow-init-sparse-faint-s4",
    "b1-l150-h2-p8-n8-c64-bf16-slow-D-z-init-zeros-s1",
    # float16's range.
    "b1-l150-h1-p16-n16-c64-fp16-none-init-big",
    "b1-l150-h1-p16-n16-c64-fp16-none-init-big-s1",
    "b1-l300-h1-p16-n16-c64-fp16-slow-init-loud-s2",
    # Views.
    "b2-l100-h4-g2-p16-n16-c64-bf16-slow-D-z-init-permuted-s1",
    "b2-l100-h2-p16-n16-c64-bf16-slow-Dp-z-bias-init-cropped-misaligned-dystrided-s2",
    "b2-l100-h4-g2-p16-n16-c64-bf16-slow-Dp-z-bias-init-expanded-dyexpanded-s2",
    "b2-l100-h2-p16-n16-c64-bf16-slow-D-init-dysummed-s3",
    "b2-l100-h2-p16-n16-c64-bf16-slow-D-z-init-dypermuted",
    "b2-l100-h2-p16-n16-c64-bf16-slow-D-init-dycropped-dymisaligned-s1",
    # Packed sequences.
    "b1-l300-h2-p16-n16-c64-fp32-slow-bias-init-packed-at20.64.127.129.129.130.256",
    "b1-l420-h2-p8-n8-fp16-none-z-init-packed-at128.383.419-s1",
    "b3-l140-h1-p8-n8-c64-fp32-slow-init-packed-at0.62-s2",
    "b1-l330-h2-p8-n8-c64-fp16-slow-init-packed-at300-s3",
    # Some inputs alone, and sizes so alike that a swap of two axes raises nothing.
    *(
        f"b1-l70-h2-p8-n8-c32-fp32-slow-D-z-bias-softplus-init-only.{names}"
        for names in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states", "x.dt.B.C.z")
    ),
    "b4-l4-h4-g4-p4-n4-c4-fp32-slow-Dp-bias-init",
)

LARGE = _parsed(
    "b1-l132000-h128-g8-p128-n16-bf16-slow-D-init",  # more than 2^31 elements, in one row
    "b1-l8192-h4-n64-bf16-slow-D-z-init-wide",
    "b1-l131072-h4-n64-bf16-slow-D-bias-softplus-init-packed-seqs40-s1",
    "b16400-l16-h4-p16-n16-c16-bf16-slow-D-init",  # batch times heads passes 65535
    "b2-l2048-h24-n128-c256-bf16-slow-D-z-bias-softplus",  # more blocks than the GPU runs at once
    "b2-l2048-h4-n64-bf16-slow-D-init-stream",
    "b2-l2048-h4-n64-bf16-slow-D-init-graph",
)

UNREACHED = ("512K tokens",)
FEATURES: dict[str, Callable[[GradCase], bool]] = {
    **{name: has for name, has in SCAN_FEATURES.items() if name not in UNREACHED},
    "from the output alone": lambda case: not case.options.isdisjoint({"nofinal", "outonly"}),
    "from the final state alone": lambda case: "stateonly" in case.options,
    "from both": lambda case: case.options.isdisjoint({"nofinal", "outonly", "stateonly"}),
    "steps of 0": lambda case: "idle" in case.options and case.options.isdisjoint({"softplus", "limit", "floor"}),
    "over 16 heads in a group": lambda case: case.heads > 16 * case.groups,
    "three chunks of 128": lambda case: case.length > 256,
    "some inputs frozen": lambda case: bool(case.only),
}
