"""A case: one call, described fully by one short name."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from mambatile_suites.status import CannotJudgeError

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
DECAYS = ("slow", "none", "fast", "extreme", "mixed")
PUBLISHED = "published"  # the announcement's own recipe, whose decay is fast
OPTIONS = {
    "D": "D per head",
    "Dp": "D per head and channel",
    "z": "a gate",
    "bias": "dt_bias",
    "softplus": "dt_softplus",
    "limit": "a dt_limit that clamps at both ends",
    "init": "initial_states",
    "nofinal": "return_final_states is off",
    "dt32": "dt in float32",
    "narrow": "D, dt_bias and initial_states in x's dtype",
    "sliced": "x, B and C are slices of one projection",
    "big": "states and mixing weights pass float16's 65504, while the output fits",
    "packed": "seq_idx",
}
SIZES = {"b": "batch", "l": "length", "h": "heads", "g": "groups", "p": "headdim", "n": "dstate", "c": "chunk_size"}
EXAMPLE = "b2-l300-h4-g2-p64-n128-c128-bf16-slow-D-init-s1"


@dataclass(frozen=True, kw_only=True)
class Case:
    batch: int
    length: int
    heads: int
    groups: int = 1
    headdim: int = 64
    dstate: int
    chunk_size: int = 128
    dtype: str
    decay: str = PUBLISHED
    options: frozenset[str] = frozenset()
    seed: int = 0

    @property
    def name(self) -> str:
        """Leaves out whatever has its default."""
        defaults = {field.name: field.default for field in fields(self)}
        words = [f"{key}{getattr(self, size)}" for key, size in SIZES.items() if getattr(self, size) != defaults[size]]
        words += [self.dtype] + [self.decay] * (self.decay != PUBLISHED)
        words += [option for option in OPTIONS if option in self.options]
        return "-".join(words + [f"s{self.seed}"] * (self.seed != 0))

    @property
    def family(self) -> str:
        """The name without the length."""
        return replace(self, length=0).name.replace("-l0", "")

    @classmethod
    def parse(cls, name: str) -> Self:
        def refuse(why: str) -> CannotJudgeError:
            return CannotJudgeError(f"The case {name!r} {why}. A name looks like {EXAMPLE}.")

        values: dict[str, Any] = {}
        options = set()
        for word in name.strip().split("-"):
            value: int | str = word
            if word in OPTIONS:
                options.add(word)
                continue
            if number := re.fullmatch(r"([blhgpncs])([0-9]{1,12})", word):
                field, value = SIZES.get(number[1], "seed"), int(number[2])
            elif word in (*DTYPES, *DECAYS, PUBLISHED):
                field = "dtype" if word in DTYPES else "decay"
            else:
                raise refuse(f"has the unknown part {word!r}")
            if field in values or (value == 0 and field != "seed"):
                raise refuse(f"gives its {field} twice" if field in values else f"has a {field} of 0")
            values[field] = value
        if missing := [field for field in ("batch", "length", "heads", "dstate", "dtype") if field not in values]:
            raise refuse(f"lacks its {' and '.join(missing)}")
        case = cls(**values, options=frozenset(options))
        if case.heads % case.groups:
            raise refuse(f"has {case.groups} groups, which does not divide its {case.heads} heads")
        if {"D", "Dp"} <= options:
            raise refuse("has both D and Dp")
        return case
