"""The Hypothesis strategies for the cases of the scan and of its gradients."""

from hypothesis import strategies as st

from mambatile_suites.core.case import DTYPES
from mambatile_suites.operators.scan.case import (
    COTANGENT_LAYOUTS,
    DIFFERENTIABLE,
    LIMITS,
    MIXES,
    PUBLISHED,
    RANGES,
    SOURCES,
    Case,
)
from mambatile_suites.operators.scan.grad_case import GradCase

CHUNKS = [128, 64, 32, 256, 16, 128, 64, 8, 24, 48, 96, 100, 7, 192, 512]
EDGES = [64, 128, 32, 256]  # of an implementation that takes chunk_size as a hint
# Mostly where the bounds are sharp, and a state outlives its chunk.
DECAYS = ["slow", "none", "slow", "mixed", "fast", "slow", "mixed", "extreme", "none", PUBLISHED]
# Each row is one choice, and None leaves all of its options out.
CHOICES: list[list[str | None]] = [
    [None, "D", "Dp"],
    *([None, option] for option in ("z", "bias", "softplus", "init")),
    [None] * 4 + [LIMITS[0], *LIMITS],
    [None, None, "packed"],
    [None, "varlen"],
    *([None] * 3 + [option] for option in ("dt32", "narrow", "int64")),
    *(
        [None] * 6 + [option]
        for option in ("nofinal", "misaligned", "expanded", "idle", "spikes", "negative", "sparse")
    ),
    [None] * 6 + ["sliced", "proj", "strided", "permuted", "cropped"],
    [None] * 16 + list(RANGES),
    [None] * 30 + list(MIXES),
    *([None] * 3 + [option] for option in ("falling", "padded", "early")),
]
GRAD_CHOICES: list[list[str | None]] = [
    [None] * 4 + list(SOURCES),
    [None] * 8 + list(COTANGENT_LAYOUTS),
    *([None] * 6 + [option] for option in ("dymisaligned", "zeros", "longsteps")),
    [None] * 16 + ["loud"],
]
# A case stays small enough for the plainest functions.
MOST_ROWS = 3000  # for one that loops over batch rows, heads and tokens
MOST_WORK = 2**24  # for one that holds a state for each token, or for each pair of chunks
MOST_PAIRS = 2**26  # for one that holds a vector for each pair of tokens in a chunk


def _size(usual: list[int], largest: int) -> st.SearchStrategy[int]:
    return st.integers(1, largest) | st.sampled_from(usual)


def _near_an_edge(chunk_size: int, most: int) -> st.SearchStrategy[int]:
    def near(edge: int) -> st.SearchStrategy[int]:
        chunks = st.integers(1, max(1, min(most // edge, 9)))
        return st.builds(lambda count, off: count * edge + off, chunks, st.sampled_from([0, 1, -1]))

    return near(chunk_size) | st.sampled_from(EDGES).flatmap(near)


@st.composite
def cases(draw: st.DrawFn) -> Case:
    chunk_size = draw(st.sampled_from(CHUNKS))
    length = draw(st.integers(1, 600) | _near_an_edge(chunk_size, 640) | st.sampled_from([1, 2, 3, 17, 1025, 1100]))
    chunks = -(-length // chunk_size)
    widest, states = MOST_PAIRS // (chunks * chunk_size**2), chunks * max(chunks, chunk_size)
    headdim = min(draw(_size([16, 8, 32, 64, 64, 80, 96, 128, 160, 256], 40)), widest)
    dstate = min(
        draw(_size([16, 8, 32, 64, 48, 128, 128, 192, 256, 320, 512], 40)), widest, 2 * MOST_WORK // (states * headdim)
    )
    # For batch times heads.
    room = max(1, min(MOST_ROWS // length, MOST_WORK // (states * headdim * dstate), widest // max(headdim, dstate)))
    groups = min(draw(st.sampled_from([1, 2, 1, 2, 3, 4, 8])), room)
    heads = groups * min(draw(st.sampled_from([1, 2, 2, 3, 3, 4, 5, 9, 17])), room // groups)
    batch = min(draw(st.sampled_from([1, 2, 1, 2, 3, 5])), room // heads)
    options = frozenset(filter(None, (draw(st.sampled_from(row)) for row in CHOICES)))

    cuts: list[int] = []
    if "packed" in options:
        places = st.integers(1, length) | _near_an_edge(chunk_size, length)
        # A second cut right behind the first makes an empty or a short sequence.
        for cut, gap in draw(st.lists(st.tuples(places, st.sampled_from([None, None, 0, 1, 2])), max_size=4)):
            cuts += [cut] if gap is None else [cut, cut + gap]
        # Whether an empty sequence 0 hands its initial state back is left open.
        cuts += [0] * (not options >= {"init", "varlen"} and draw(st.sampled_from([0, 0, 0, 0, 1])))
    return Case(
        batch=batch,
        length=length,
        heads=heads,
        groups=groups,
        headdim=headdim,
        dstate=dstate,
        chunk_size=chunk_size,
        dtype=draw(st.sampled_from(list(DTYPES))),
        decay=draw(st.sampled_from(DECAYS)),
        cuts=tuple(sorted(cuts)),
        seed=draw(st.integers(0, 999)),
    ).but(options=options)


@st.composite
def grad_cases(draw: st.DrawFn) -> GradCase:
    case = draw(cases())
    # Autograd keeps what a forward pass drops, so the plainest functions have room for fewer rows.
    case = case.but(batch=min(case.batch, max(1, MOST_ROWS // 2 // (case.length * case.heads))))
    options = case.options.union(filter(None, (draw(st.sampled_from(row)) for row in GRAD_CHOICES)))
    options -= set() if options.isdisjoint(RANGES) else {"longsteps"}
    only = draw(st.sets(st.sampled_from(list(DIFFERENTIABLE)))) if draw(st.sampled_from([0, 0, 0, 1])) else ()
    drawn = GradCase(**vars(case)).but(options=options, only=only)
    return drawn.but(only=()) if drawn.flaw() else drawn
