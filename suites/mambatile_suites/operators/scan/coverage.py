"""The head shapes of real models, what they are crossed with, and the sizes at which kernels' tiles and grids end."""

from mambatile_suites.core.coverage import Coverage
from mambatile_suites.operators.scan.case import COTANGENT_LAYOUTS, MIXES, Case
from mambatile_suites.operators.scan.grad_case import GradCase

# Mamba-2, Codestral Mamba and Nemotron-H; Zamba2; Falcon-H1; a Nemotron.
HEAD_SHAPES = ("p64-n128", "p64-n64", "p128-n256", "p80-n128")
ARGUMENTS = (
    ("", "D", "Dp"),
    ("", "limit", "floor"),
    ("", "sliced", "proj"),
    *(("", option) for option in ("z", "bias", "softplus", "init", "dt32", "narrow")),
)
BASE = "l70-h2-c64-D-z-bias-init"
EXTRAS = (
    *(f"b1-slow-{word}" for word in MIXES if word != "mixcu"),
    *(f"b2-slow-{word}" for word in ("strided", "permuted", "cropped", "misaligned", "expanded")),
    *(f"b2-slow-packed-{word}" for word in ("int64", "falling", "padded", "strided-misaligned")),
    *(f"b1-slow-{word}" for word in ("cap", "idle", "spikes", "negative", "sparse", "bf16-faint")),
    *(f"b1-fp16-none-{word}" for word in ("big", "bigstep", "biggate")),
)
EVERY = "D-z-bias-softplus-init"
EDGES = (
    f"b1-l20-h300-p2-n2-c16-fp32-slow-{EVERY}",
    f"b1-l20-h272-g136-p2-n2-c16-fp16-slow-{EVERY}",
    f"b300-l10-h1-p2-n2-c8-bf16-slow-{EVERY}",
    f"b1-l2400-h1-p2-n2-fp32-slow-{EVERY}-packed-seqs600",
    # The heads of Mamba-2 2.7B, and of Nemotron-H.
    f"b1-l40-h80-n128-c32-bf16-slow-{EVERY}",
    f"b1-l40-h128-g8-n128-c32-bf16-slow-{EVERY}",
)

SCAN = Coverage(
    kind=Case,
    shapes=HEAD_SHAPES,
    factors=(
        ("b1", "b2", "b2-packed", "b1-packed-varlen"),
        ("h2-slow", "h4-g2-slow"),
        ("l256", "l270"),
        ("c128", "c256"),
        ("", "nofinal"),
        *ARGUMENTS,
    ),
    base=BASE,
    extras=(
        *EXTRAS,
        *(f"b1-slow-packed-varlen-{word}" for word in ("mixcu", "early", "padded-falling", "strided-misaligned")),
    ),
    edges=(
        "b1-l33000-h1-p2-n2-c256-fp32-slow-D-z-init",
        *EDGES,
        "b1-l2400-h1-p2-n2-bf16-slow-init-packed-varlen-seqs600",
        # A state that is rounded after each chunk leaves its bound only after dozens of them.
        *(f"b1-l8200-h1-{shape}-bf16-none-init" for shape in HEAD_SHAPES),
    ),
)

GRADIENTS = Coverage(
    kind=GradCase,
    shapes=HEAD_SHAPES,
    factors=(
        ("b1-h2-slow-packed", "b2-h1-slow", "b1-h4-g2-slow"),
        ("l128", "l140"),
        ("c64", "c128", "c256"),
        ("", "nofinal", "outonly"),
        *ARGUMENTS,
    ),
    base=BASE,
    extras=(
        *EXTRAS,
        *(f"b1-slow-{word}" for word in (*COTANGENT_LAYOUTS, "dymisaligned", "stateonly", "zeros", "fp16-loud")),
        "b1-none-softplus-longsteps",
    ),
    edges=("b1-l33000-h1-p1-n1-c256-fp32-slow-D-z-init", *EDGES),
)
