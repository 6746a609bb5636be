"""The cases of the scan that are benchmarked, tuned and compiled."""

from mambatile_suites.core.claim import BENCHMARK

MAMBA2_2_7B = "b4-l4096-h80-n128-c256-bf16-D-init"
CODESTRAL = "b4-l4096-h128-g8-n128-c256-bf16-D-init"  # and Nemotron-H

GRIDS = {
    "quick": [*BENCHMARK.cases((2048, 16384, 65536)), MAMBA2_2_7B, CODESTRAL],
    "published": BENCHMARK.cases(),
    "models": [
        "b8-l2048-h24-n128-c256-bf16-D-init",  # Mamba-2 130M
        "b2-l6144-h48-n128-c256-bf16-D-init",  # Mamba-2 780M
        "b3-l3000-h64-n128-c256-bf16-D-init",  # Mamba-2 1.3B
        MAMBA2_2_7B,
        "b1-l32768-h80-n128-c256-bf16-D-init",
        CODESTRAL,
        "b2-l5120-h80-n64-c256-bf16-D-init",  # Zamba2
        "b2-l8192-h32-g2-p128-n256-c256-bf16-D-init",  # Falcon-H1
        "b2-l4096-h128-g8-p80-n128-c256-bf16-D-init",  # a Nemotron
    ],
    # Three shapes: plain, as a model calls the scan, and packed.
    "options": [
        f"b4-l{length - shorter}-{shape}-bf16-D-init{words}"
        for length, shape in ((16384, "h8-n128"), (4096, "h80-n128-c256"), (4096, "h128-g8-n128-c256"))
        for shorter, words in ((0, ""), (3, "-z-bias-softplus-sliced"), (0, "-packed"))
    ],
    "dtypes": [
        f"{shape.replace('bf16', dtype)}{words}"
        for shape in (MAMBA2_2_7B, CODESTRAL)
        for dtype in ("fp16", "fp32")
        for words in ("", "-packed")
    ],
    # Parts of `mambatile reproduce`.
    "ablation": BENCHMARK.cases((2048, 32768)),
    "chunks": [name for size in (64, 128, 256, 512) for name in BENCHMARK.cases((2048, 16384), (128, 512), size)],
    # Small enough for a CPU, where it exercises the benchmark path and says nothing of the kernels' speed.
    "smoke": ["b1-l256-h4-n64-fp32-D-init", "b1-l1024-h4-n64-fp32-D-init"],
}
GRADIENT_GRID = [*GRIDS["models"], *BENCHMARK.cases([2**power for power in range(12, 17)], (64, 128))]
GRADIENT_DTYPES = [MAMBA2_2_7B.replace("bf16", dtype) for dtype in ("bf16", "fp16", "fp32")]

THREE, BOTH, FUSED = ("three-kernel",), ("three-kernel", "fused"), ("fused",)
COMPILED = {  # with the backends
    "b4-l16384-h8-n64-bf16-D-init": THREE,  # the published grid's smallest state
    "b4-l16384-h8-n512-bf16-D-init": THREE,  # and its largest, which is the first to spill
    "b2-l3001-h24-n128-c256-bf16-Dp-z-bias-softplus": BOTH,  # Mamba-2 130M, at a length that no tile divides
    "b2-l2048-h8-n64-fp32-D": THREE,  # tf32 matmuls
    "b4-l16384-h8-n128-fp16-D-init": THREE,  # float16 with its scales
    "b1-l1024-h4-n64-fp16-Dp-z": FUSED,  # an unswapped walk with those scales
    "b1-l16384-h24-n64-bf16-D-init-packed-varlen": FUSED,  # packed sequences and their states
    # Every configuration of the Hopper kernel.
    **{
        f"b4-l4096-{heads}-n{dstate}-{dtype}-D{gate}": ("cute",)
        for dstate in (64, 128, 256)
        for heads, dtype in (("h3", "bf16"), ("h3", "fp16"), ("h128", "bf16"))[: 2 + (dstate == 128)]
        for gate in ("", "-z")
    },
}
COMPILED_GRADIENTS = {
    # It has every backward kernel in cuTile, and its forward pass is compiled as a case of the scan anyway.
    "grad-b2-l3001-h24-n128-c256-bf16-Dp-z-bias-softplus": ("cutile",),
    **{f"grad-b4-l4096-h128-n{dstate}-bf16-D": ("cute",) for dstate in (64, 128)},
}
