"""The scan's cases that every run has, so that nothing in `features` is left to luck."""

import itertools
from collections.abc import Callable

from mambatile_suites.operators.scan.case import ARGUMENTS, Case
from mambatile_suites.operators.scan.coverage import HEAD_SHAPES
from mambatile_suites.operators.scan.inputs import cuts_of


def _parsed(*names: str) -> list[Case]:
    return [Case.parse(name) for name in names]


# One shape for all of these, so that a GPU compiles few kernels anew.
ALONE = ("D", "Dp", "z", "bias", "softplus", "limit", "init", "nofinal", "packed", "packed-varlen")

FIXED = _parsed(
    "b2-l200-h2-p16-n16-c64-fp16-slow-s1",
    *(f"b1-l200-h2-p16-n16-c64-fp16-slow-{option}-s{seed}" for seed, option in enumerate(ALONE)),
    # Everything together.
    "b2-l300-h4-g2-p80-n48-c256-bf16-slow-Dp-z-bias-softplus-limit-init-sliced-s1",
    "b2-l259-h6-g2-p24-n20-c64-fp32-slow-D-z-bias-softplus-limit-init-proj-packed-s2",
    "b3-l131-h6-g3-p5-n3-c48-fp16-mixed-Dp-z-bias-floor-init-dt32-narrow-strided-packed-int64-s3",
    # The shapes that the policies were tuned for.
    "b1-l512-h4-n64-bf16-slow-D-init",
    "b1-l384-h2-n128-bf16-slow-D-init-s1",
    "b1-l384-h1-n256-bf16-slow-D-init-s2",
    "b1-l384-h1-n512-bf16-slow-D-init",
    "b1-l256-h4-n64-bf16-D-init",
    # Lengths around a chunk's edge, and many chunks.
    "b2-l1-h3-p24-n20-fp32-slow-D-z-init-s1",
    "b1-l2-h3-p24-n20-fp32-fast-D-z-init-s2",
    "b1-l127-h3-p24-n20-fp32-slow-D-z-init-s3",
    "b1-l129-h3-p24-n20-fp32-none-D-z-init",
    "b1-l128-h3-p24-n20-fp32-slow-softplus-cap-init-s1",
    "b1-l4200-h1-p16-n16-c32-bf16-none-init-s1",
    "b1-l1100-h2-p16-n16-c512-fp16-slow-init-s2",
    # Sizes past a tile.
    "b1-l140-h1-p264-n300-c100-fp16-slow-Dp-z-init-s1",
    "b1-l70-h33-p4-n4-c24-fp32-slow-D-bias-init-s2",
    "b9-l40-h16-g8-p2-n2-c16-fp32-mixed-D-init",
    # Steps and decays.
    "b1-l200-h4-p16-n16-c64-bf16-slow-bias-softplus-s2",
    "b1-l200-h8-p4-n4-c64-fp16-fast-D-bias-softplus-s1",
    "b1-l200-h2-p16-n16-c64-fp16-none-z-softplus-spikes-s1",
    "b1-l300-h4-p8-n8-c64-fp32-slow-init-idle-negative-s2",
    "b1-l300-h4-p8-n8-c64-fp32-mixed-bias-softplus-init-idle",
    "b1-l300-h4-p8-n8-c64-fp32-extreme-init-spikes-s1",
    "b1-l300-h4-p8-n8-c64-fp32-fast-init-sparse-s3",
    "b1-l700-h4-p8-n8-c64-fp32-slow-init-sparse-faint-s4",
    # float16's range.
    "b1-l300-h2-p32-n32-fp16-none-init-big",
    "b1-l300-h2-p32-n32-fp16-none-init-big-s1",
    "b1-l300-h2-p32-n32-fp16-none-init-bigstep-s2",
    "b1-l200-h2-p16-n16-c64-fp16-none-D-z-biggate-s3",
    # Views.
    "b2-l150-h4-g2-p16-n16-c64-bf16-slow-D-z-init-permuted-s1",
    "b2-l150-h2-p16-n16-c64-bf16-slow-Dp-z-bias-init-cropped-misaligned-s2",
    "b2-l150-h4-g2-p16-n16-c64-bf16-slow-Dp-z-init-expanded-s3",
    "b2-l192-h4-g2-p4-n1-c64-bf16-slow-D-bias-dt32-misaligned-expanded",
    "b1-l150-h2-p16-n16-c64-bf16-slow-D-z-bias-softplus-init-misaligned-s1",
    # Packed sequences.
    "b1-l300-h2-p16-n16-c64-fp32-slow-init-packed-varlen-at20.64.127.129.129.130.256",
    "b1-l420-h4-g2-p16-n16-bf16-none-D-z-init-packed-varlen-at128.383.419.420-s1",
    "b3-l300-h2-p16-n16-c64-fp32-slow-init-packed-at0.62.255-s2",
    "b1-l400-h2-p4-n4-c32-fp32-mixed-init-nofinal-packed-varlen-seqs300-s3",
    # Whole tiles along every axis at once, and sizes so alike that a swap of two axes raises nothing.
    "b2-l192-h4-g2-p128-n128-c64-bf16-slow-D-z-init-s1",
    "b8-l8-h8-g8-p8-n8-c8-fp32-slow-D-bias-init",
)

LARGE = _parsed(
    "b1-l270000-h128-g8-n64-bf16-slow-D-init",  # more than 2^31 elements, in one row
    "b9-l32768-h128-g8-n64-bf16-slow-D-init-s1",  # and in rows that each have fewer
    "b1-l8192-h4-n64-bf16-slow-D-z-init-wide",
    "b1-l524288-h4-n64-bf16-slow-D-init",
    "b1-l524288-h4-n64-bf16-none-D-init-packed-varlen-seqs40-s1",
    "b16400-l32-h4-p16-n16-c8-bf16-slow-D-init",  # batch times heads, and batch times chunks, pass 65535
    "b2-l2048-h4-n64-bf16-slow-D-init-stream",
    "b2-l2048-h4-n64-bf16-slow-D-init-graph",
    "b1-l2048-h4-n64-bf16-slow-D-init-graph-packed-varlen-s1",
)


Feature = Callable[[Case], bool]
ARGUMENT_WORDS = {word for words in ARGUMENTS.values() for word in words}


def _uneven(size: int) -> bool:
    return size & (size - 1) != 0


def _beside_an_edge(token: int, case: Case, offset: int) -> bool:
    return token > 1 and (token - offset) % case.chunk_size == 0


def _length(offset: int) -> Feature:
    return lambda case: _beside_an_edge(case.length, case, offset)


def _cut(offset: int) -> Feature:
    return lambda case: any(_beside_an_edge(cut, case, offset) for cut in cuts_of(case) if cut < case.length)


def _sequence(tokens: int) -> Feature:
    def has(case: Case) -> bool:
        ends = [0, *cuts_of(case), case.length]
        return "packed" in case.options and any(end - begin == tokens for begin, end in itertools.pairwise(ends))

    return has


def _alone(*words: str) -> Feature:
    return lambda case: case.options & ARGUMENT_WORDS == set(words)


def _head(shape: str) -> Feature:
    return lambda case: shape == f"p{case.headdim}-n{case.dstate}"


FEATURES: dict[str, Feature] = {
    "one token": lambda case: case.length == 1,
    "length before an edge": _length(-1),
    "length on an edge": _length(0),
    "length after an edge": _length(1),
    "over 64 chunks": lambda case: case.length > 64 * case.chunk_size,
    "uneven chunk": lambda case: _uneven(case.chunk_size),
    "uneven headdim": lambda case: _uneven(case.headdim),
    "uneven dstate": lambda case: _uneven(case.dstate),
    "chunk over 256": lambda case: case.chunk_size > 256,
    "headdim over 128": lambda case: case.headdim > 128,
    "dstate over 256": lambda case: case.dstate > 256,
    "odd heads": lambda case: case.heads > 1 and case.heads % 2 == 1,
    "groups of several heads": lambda case: 1 < case.groups < case.heads,
    "batch 1": lambda case: case.batch == 1,
    "batch over 1": lambda case: case.batch > 1,
    "no option": _alone(),
    **{f"{word} alone": _alone(word) for word in ("D", "Dp", "z", "bias", "softplus", "limit", "init", "packed")},
    "all options": lambda case: len(case.options & ARGUMENT_WORDS) >= 7,
    "float16 overflow": lambda case: case.dtype == "fp16" and not case.options.isdisjoint(case.KINDS["overflow"]),
    "cut before an edge": _cut(-1),
    "cut on an edge": _cut(0),
    "cut after an edge": _cut(1),
    "empty sequence": _sequence(0),
    "one-token sequence": _sequence(1),
    "over 256 heads": lambda case: case.heads > 256,
    "over 256 rows": lambda case: case.batch > 256,
    "over 512 sequences": lambda case: case.sequences > 512,
    "32K tokens": lambda case: case.length >= 2**15,
    **{f"model head {shape}": _head(shape) for shape in HEAD_SHAPES},
    "over 2^31 elements": lambda case: case.batch * case.length * case.heads * case.headdim > 2**31,
    "512K tokens": lambda case: case.length >= 2**19,
    "batch x heads over 65535": lambda case: case.batch * case.heads > 65535,
}
