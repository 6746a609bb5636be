"""A case of the scan: one call, described fully by one short name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from mambatile_suites.core.case import MIXED, NamedCase, described_mixes, known_name, ungrouped
from mambatile_suites.core.supports import Supports

DECAYS = ("slow", "none", "fast", "extreme", "mixed")
PUBLISHED = "published"  # the announcement's own recipe, whose decay is fast
MIXES = {
    "mixdt": ("dt",),
    "mixA": ("A",),
    "mixB": ("B",),
    "mixC": ("C",),
    "mixBC": ("B", "C"),
    "mixD": ("D",),
    "mixz": ("z",),
    "mixbias": ("dt_bias",),
    "mixinit": ("initial_states",),
    "mixcu": ("cu_seqlens",),
}
OPTIONS = {
    "D": "D per head",
    "Dp": "D per head and channel",
    "z": "a gate",
    "bias": "dt_bias",
    "softplus": "dt_softplus",
    "limit": "a dt_limit that clamps at both ends",
    "floor": "a dt_limit that clamps from below",
    "cap": "a dt_limit that clamps from above",
    "init": "initial_states",
    "nofinal": "return_final_states is off",
    "dt32": "dt in float32",
    "narrow": "D, dt_bias and initial_states in x's dtype",
    **described_mixes(MIXES),
    "sliced": "x, B and C are slices of one projection",
    "proj": "z, x, B, C and dt are slices of one projection",
    "wide": "x, B, C, z and dt are slices of a projection so wide that their offsets pass 2^31",
    "strided": "every tensor takes each second element of a larger one",
    "permuted": "the last axis is not the innermost in memory, as after a convolution",
    "cropped": "every tensor is the corner of one that is larger along each axis",
    "misaligned": "every tensor starts one element past an aligned address",
    "expanded": "most tensors have a stride of 0",
    "idle": "long runs of steps of zero",
    "spikes": "a few steps of 30 to 200, and gates of about 100",
    "negative": "some steps are negative until dt_limit clamps them",
    "sparse": "x is zero at most tokens, so the output is what is left of a few",
    "faint": "x and the initial state are about 2^-40",
    "big": "states and mixing weights pass float16's 65504, while the output fits",
    "bigstep": "d * x passes 65504, while the output fits",
    "biggate": "the output passes 65504 until the gate shrinks it",
    "packed": "seq_idx",
    "varlen": "cu_seqlens and return_varlen_states",
    "int64": "seq_idx and cu_seqlens in int64",
    "falling": "after sequence 0, the labels of seq_idx fall",
    "padded": "the last quarter of each row is padding, which has a seq_idx of -1",
    "early": "cu_seqlens ends before the last sequence",
    "stream": "the call runs on a stream of its own",
    "graph": "the call is captured in a CUDA graph",
}
LIMITS = ("limit", "floor", "cap")
LAYOUTS = ("sliced", "proj", "wide", "strided", "permuted", "cropped")
RANGES = ("faint", "big", "bigstep", "biggate")
NEEDS = dict.fromkeys(("varlen", "int64", "falling", "padded"), "packed")
NEEDS |= {"early": "varlen", "mixcu": "varlen", "biggate": "z"}
# Other names by which a declaration can speak of options: first those that are arguments, then the rest.
ARGUMENTS = {
    "D": ("D",),
    "Dp": ("Dp",),
    "z": ("z",),
    "dt_bias": ("bias",),
    "dt_softplus": ("softplus",),
    "dt_limit": LIMITS,
    "initial_states": ("init",),
    "seq_idx": ("packed",),
    "cu_seqlens": ("varlen",),
    "return_varlen_states": ("varlen",),
}
KINDS = {"views": (*LAYOUTS, "misaligned", "expanded"), "overflow": ("big", "bigstep", "biggate")}
SIZES = {"b": "batch", "l": "length", "h": "heads", "g": "groups", "p": "headdim", "n": "dstate", "c": "chunk_size"}
EXAMPLE = "b2-l300-h4-g2-p64-n128-c128-bf16-slow-D-init-s1"
# Of the gradients' cases. One declaration speaks of a function's results and of its gradients.
# The inputs that have a gradient, each with the options that pass it. The first five are always there.
DIFFERENTIABLE: dict[str, tuple[str, ...]] = dict.fromkeys(("x", "dt", "A", "B", "C"), ()) | {
    "D": ("D", "Dp"),
    "z": ("z",),
    "dt_bias": ("bias",),
    "initial_states": ("init",),
}
SOURCES = {
    "outonly": "the final state is returned, but the loss uses only the output",
    "stateonly": "the loss uses only the final state",
}
COTANGENT_LAYOUTS = {
    "dysummed": "the cotangents have strides of 0, as after y.sum().backward()",
    "dyexpanded": "the cotangents have a stride of 0 along one axis",
    "dystrided": "the cotangents take each second element of larger tensors",
    "dypermuted": "the cotangents' last axis is not the innermost in memory",
    "dycropped": "the cotangents are corners of larger tensors",
}
GRAD_OTHERS = {
    "dymisaligned": "the cotangents start one element past an aligned address",
    "loud": "the cotangents are scaled up, as for training in float16, until the state's gradient passes 65504",
    "longsteps": "steps 16 times as long at the same decay, which reach the bend of the softplus",
    "zeros": "some elements and some whole tokens of x, B, C, z and the output's cotangent are exactly 0",
}
GRAD_OPTIONS = SOURCES | COTANGENT_LAYOUTS | GRAD_OTHERS
GRAD_KINDS = {"views": (*KINDS["views"], *COTANGENT_LAYOUTS, "dymisaligned"), "overflow": (*KINDS["overflow"], "loud")}


@dataclass(frozen=True, kw_only=True)
class Case(NamedCase):
    SIZES = SIZES
    WORDS: ClassVar = NamedCase.WORDS | {"decay": (*DECAYS, PUBLISHED)}
    OPTIONS = OPTIONS
    EXCLUSIVE: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("D", "Dp"),
        LIMITS,
        LAYOUTS,
        RANGES,
        tuple(MIXES),
        ("stream", "graph"),
    )
    NEEDS = NEEDS
    ARGUMENTS = ARGUMENTS
    MIXES = MIXES
    KINDS = KINDS
    HINTS = ("chunk_size",)
    ALIASES: ClassVar = {"seqlen": "length", "nheads": "heads", "ngroups": "groups", "d_state": "dstate"}
    SCALE = "length"
    EXAMPLE = EXAMPLE

    batch: int
    length: int
    heads: int
    groups: int = 1
    headdim: int = 64
    dstate: int
    chunk_size: int = 128
    decay: str = PUBLISHED
    # With `packed`, either or neither: the tokens at which a sequence starts ("at64.64.65", where the second
    # sequence is empty), or how many sequences of random lengths each row has ("seqs16"; else 4).
    cuts: tuple[int, ...] = ()
    sequences: int = 0

    def flaw(self) -> str | None:
        if flaw := super().flaw() or ungrouped(self.heads, self.groups):
            return flaw
        if lacking := [option for option, need in NEEDS.items() if option in self.options and need not in self.options]:
            return f"has {lacking[0]} without {NEEDS[lacking[0]]}"
        if "faint" in self.options and self.dtype == "fp16":
            return "is faint, which float16 cannot hold"
        if "varlen" in self.options and self.batch > 1:
            return "has varlen, which needs a batch of 1"
        if (self.cuts or self.sequences) and "packed" not in self.options:
            return "describes sequences without being packed"
        if self.cuts and self.sequences:
            return "has both cuts and a number of sequences"
        if list(self.cuts) != sorted(self.cuts) or any(cut > self.length for cut in self.cuts):
            return f"has cuts that do not rise from 0 to at most its length, {self.length}"
        return None

    def but(self, **changes: Any) -> Self:
        case = replace(self, **changes)
        options = set(case.options)
        options -= {"varlen"} if case.batch > 1 else set()
        options -= {"faint"} if case.dtype == "fp16" else set()
        for option, need in NEEDS.items():
            options -= set() if need in options else {option}
        packed = "packed" in options
        cuts = tuple(cut for cut in case.cuts if packed and cut <= case.length)
        return replace(case, options=frozenset(options), cuts=cuts, sequences=case.sequences * packed)

    def narrowed(self, declared: Supports) -> Self:
        case = super().narrowed(declared)
        if declared.excluded(type(self)).issuperset(LIMITS):  # with no dt_limit, nothing clamps a step
            case = case.but(options=case.options - {"negative"})
        return case if declared.final_states else case.but(options=case.options | {"nofinal"})

    def with_other_scalars(self) -> Iterator[Self]:
        yield self.toggled("softplus")
        yield self.but(options=self.options.difference(LIMITS) | {"cap" if "limit" in self.options else "limit"})
        yield self.but(chunk_size=64 if self.chunk_size == 128 else 128)
        yield self.toggled("nofinal")
        yield self.toggled("varlen")

    def obeys(self, declared: Supports) -> bool:
        return not (declared.whole_chunks and self.length % self.chunk_size)

    @classmethod
    def check_declaration(cls, declared: Supports) -> None:
        for name in declared.gradients or ():
            known_name(name, DIFFERENTIABLE)

    @classmethod
    def declarable(cls) -> dict[str, tuple[str, ...]]:
        return {option: (option,) for option in OPTIONS | GRAD_OPTIONS} | ARGUMENTS | GRAD_KINDS | {MIXED: tuple(MIXES)}

    def simpler(self) -> Iterator[Self]:
        yield self.but(chunk_size=Case.chunk_size)  # which the name leaves out
        is_usual = self.chunk_size == Case.chunk_size
        yield from (case for case in super().simpler() if not is_usual or case.chunk_size == self.chunk_size)
        if self.sequences:
            yield self.but(sequences=self.sequences // 2)
        for index, cut in enumerate(self.cuts):
            before, after = self.cuts[:index], self.cuts[index + 1 :]
            yield from (self.but(cuts=cuts) for cuts in (before + after, (*before, cut // 2, *after)) if cuts)
        if self.groups > 1:
            yield self.but(heads=self.heads // self.groups * (self.groups - 1), groups=self.groups - 1)
            yield self.but(heads=self.heads - self.groups)

    @classmethod
    def _read(cls, word: str) -> tuple[str, Any] | None:
        if re.fullmatch(r"at[0-9]{1,12}(\.[0-9]{1,12})*", word):
            return "cuts", tuple(map(int, word.removeprefix("at").split(".")))
        if re.fullmatch(r"seqs[1-9][0-9]{0,5}", word):
            return "sequences", int(word.removeprefix("seqs"))
        return super()._read(word)

    def _option_words(self) -> list[str]:
        cuts = [f"at{'.'.join(map(str, self.cuts))}"] * bool(self.cuts)
        return [*super()._option_words(), *cuts, *[f"seqs{self.sequences}"] * bool(self.sequences)]
