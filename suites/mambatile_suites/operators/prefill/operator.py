"""Prefill, as the suites see it."""

from mambatile import mamba_chunk_scan_varlen
from mambatile_reference.peers import SGLANG, VLLM
from mambatile_suites.core.case import cases_of, names_of
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.engines import of_engine
from mambatile_suites.core.implementation import CUTE, CUTILE, EITHER, OURS, TORCH, of_ours
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.pools import padding_is_zero
from mambatile_suites.core.recording import runs_on_cute
from mambatile_suites.core.supports import supports
from mambatile_suites.operators.prefill import requests
from mambatile_suites.operators.prefill.case import PrefillCase, drawn, make_inputs
from mambatile_suites.operators.prefill.expectation import PrefillExpectation
from mambatile_suites.operators.scan.implementations import CUTE_SIZES

MODEL = "D-bias-softplus-indexed-out-sliced"
# An engine's scheduler makes none of the first five.
ENGINES = supports(
    without=["stateless", "padded", "empty", "given", "graph", "strided", "cropped", "mixed_dtypes", "overflow"]
)
CUTE_SUPPORTS = supports(without=["mixB", "mixC", "mixz", "strided", "cropped", "misaligned"], **CUTE_SIZES)

OPERATOR = Operator(
    function=mamba_chunk_scan_varlen,
    case=PrefillCase,
    extends="scan",
    make_inputs=make_inputs,
    expect=PrefillExpectation,
    traits=requests.TRAITS,
    conventions=[padding_is_zero(requests.padding_of)],
    writes=requests.WRITTEN,
    activations=("x", "B", "C"),
    call=requests.call,
    floor_bytes=requests.floor_bytes,
    implementations=[
        of_ours(OURS, mamba_chunk_scan_varlen, "cuTile", hopper_label=EITHER),
        of_ours(CUTE, mamba_chunk_scan_varlen, "CuTe DSL", supports=CUTE_SUPPORTS, repeats_ours=runs_on_cute),
        of_ours(CUTILE, mamba_chunk_scan_varlen, "cuTile", repeats_ours=lambda *call: not runs_on_cute(*call)),
        of_ours(TORCH, mamba_chunk_scan_varlen, "PyTorch chunked", tf32=False),
        *(of_engine(engine.name, "prefill", ENGINES) for engine in (VLLM, SGLANG)),
    ],
    drawn=drawn,
    # With seeds 0 and 4 the interpreter plays a whole H100, on which so few heads are cut into segments.
    fixed=cases_of(
        PrefillCase,
        f"r3-l200-h2-n128-bf16-slow-{MODEL}-fresh-checkpoints",
        "r2-l1700-h1-p16-n16-bf16-none-D-indexed-checkpoints-padded-s4",
        "r7-l150-h4-g2-p20-n24-fp16-slow-Dp-z-big-stateless-fresh-checkpoints-padded-empty-int64-s1",
        "r2-l1300-h1-p8-n8-fp16-slow-statefp16-limit-given-checkpoints",
        "r4-l90-h1-p70-n70-fp32-mixed-statebf16-z-spikes-stateless-empty-out-cropped-misaligned-s3",
    ),
    coverage=Coverage(
        kind=PrefillCase,
        shapes=("p64-n128", "p64-n64", "p128-n256", "p80-n128"),
        factors=(
            ("r1-l70", "r3-l40-indexed", "r4-l40-stateless-empty"),
            ("h1-slow", "h2-g2-slow"),
            ("", "statebf16"),
            ("", "D", "Dp"),
            *(("", word) for word in ("z", "bias-softplus", "fresh", "checkpoints", "padded", "out", "sliced")),
        ),
        base="r3-l30-h2-slow-D-z-bias-softplus-indexed-fresh-out",
        extras=(
            "statefp16",
            "limit",
            "dt32",
            "given",
            "int64",
            "strided",
            "cropped",
            "misaligned",
            *(f"given-{word}" for word in PrefillCase.MIXES),
        ),
        edges=(
            "r600-l900-h1-p2-n2-fp32-slow-stateless-empty-padded",
            "r2-l9-h130-p2-n2-bf16-slow-D-indexed",
            "r1-l8300-h1-p4-n4-bf16-none-checkpoints",
            "r3-l20-h1-p4-n4-fp32-slow-given-checkpoints-strided-misaligned",
        ),
    ),
    large=cases_of(
        PrefillCase,
        f"r9-l8192-h128-g8-n128-bf16-slow-{MODEL}-fresh-checkpoints-padded-empty",
        f"r5-l8200-h16-n128-bf16-slow-{MODEL}-fresh-checkpoints-padded-empty-graph",
    ),
    features={"several groups": lambda case: case.groups > 1, "a long request": lambda case: case.length > 1024},
    grids={
        # Nemotron-H whole, and an eighth of it as under tensor parallelism.
        "serving": names_of(
            PrefillCase,
            *(
                f"r{r}-l{length}-{heads}-n128-bf16-{MODEL}"
                for heads in ("h128-g8", "h16")
                for r, length in requests.MIXES
            ),
        ),
        "prefill-smoke": names_of(PrefillCase, *(f"r{count}-l256-h4-n64-fp32-D-indexed" for count in (1, 4))),
    },
    default_grids=("serving", "prefill-smoke"),
    compiled=dict.fromkeys(names_of(PrefillCase, f"r8-l8192-h16-n128-bf16-{MODEL}-checkpoints"), ("cutile", "cute")),
)
