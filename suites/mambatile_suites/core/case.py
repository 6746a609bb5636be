"""How the cases of every operator are spelled: sizes, words, options and a seed, joined by hyphens."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, TypeVar

from mambatile_suites.core.status import CannotJudgeError

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
DEFAULT = "scan"  # the operator whose cases have no prefix, and that a user's function is taken for
MIXED = "mixed_dtypes"  # in a declaration: all of an operator's MIXES


def described_mixes(mixes: dict[str, tuple[str, ...]]) -> dict[str, str]:
    return {word: f"{' and '.join(names)} in another dtype than usual" for word, names in mixes.items()}


@dataclass(frozen=True, kw_only=True)
class NamedCase:
    """One call, described fully by one short name. An operator adds a field for each of its SIZES and WORDS."""

    PREFIX: ClassVar[str] = ""  # the operator's name; the scan's cases have none
    SIZES: ClassVar[dict[str, str]]  # letter: field
    WORDS: ClassVar[dict[str, tuple[str, ...]]] = {"dtype": tuple(DTYPES)}  # field: its values
    OPTIONS: ClassVar[dict[str, str]]  # word: meaning
    EXCLUSIVE: ClassVar[tuple[tuple[str, ...], ...]] = ()  # of each of these sets of options, at most one
    NEEDS: ClassVar[dict[str, str]] = {}  # an option: another without which no case has it
    ARGUMENTS: ClassVar[dict[str, tuple[str, ...]]] = {}  # an optional argument: the options that pass it
    MIXES: ClassVar[dict[str, tuple[str, ...]]] = {}  # an option: the arguments that it gives another dtype
    KINDS: ClassVar[dict[str, tuple[str, ...]]] = {}  # a name for several options, in a declaration
    HINTS: ClassVar[tuple[str, ...]] = ()  # the sizes that no tensor has
    ALIASES: ClassVar[dict[str, str]] = {}  # other spellings of its sizes, in a grid file
    SCALE: ClassVar[str]  # the size that varies within a family
    EXAMPLE: ClassVar[str]

    dtype: str
    options: frozenset[str] = frozenset()
    seed: int = 0

    @property
    def name(self) -> str:
        """Leaves out whatever has its default."""
        return "-".join(self._words())

    @property
    def family(self) -> str:
        """The name without the size that a plot runs along."""
        [letter] = (letter for letter, size in self.SIZES.items() if size == self.SCALE)
        return "-".join(word for word in self._words() if word != f"{letter}{getattr(self, self.SCALE)}")

    @property
    def bulk(self) -> int:
        """Orders cases roughly by their cost."""
        return math.prod(getattr(self, size) for size in self.SIZES.values() if size not in self.HINTS)

    def flaw(self) -> str | None:
        """Why no such call can be made, in words that follow "The case"."""
        if empty := [size for size in self.SIZES.values() if getattr(self, size) < 1]:
            return f"has a {empty[0]} of 0"
        for rivals in self.EXCLUSIVE:
            if len(given := [option for option in rivals if option in self.options]) > 1:
                return f"has both {given[0]} and {given[1]}"
        return None

    def but(self, **changes: Any) -> Self:
        """A copy with these changes, and whatever else must change with them. It may still have a flaw."""
        return replace(self, **changes)

    def with_other_values(self) -> Self:
        """Return this with the next seed of the same parity, which chooses between kinds of values."""
        return self.but(seed=self.seed + 2)

    def with_other_scalars(self) -> Iterator[Self]:
        """Yield cases whose tensors have the same layouts, and of whose other arguments one differs."""
        yield from ()

    def toggled(self, option: str) -> Self:
        return self.but(options=self.options ^ {option})

    def narrowed(self, declared: Any) -> Self:
        """Return this case within what a declaration implies: no operand has a dtype that x may not have."""
        is_declared = ("bf16" if self.dtype == "fp32" else "fp32") in declared.dtypes
        return self if is_declared else self.but(options=self.options.difference(self.MIXES))

    def obeys(self, declared: Any) -> bool:
        """Return whether its sizes and options go together as a declaration demands."""
        return True

    @classmethod
    def check_declaration(cls, declared: Any) -> None:
        if declared.whole_chunks or not declared.final_states:
            raise CannotJudgeError(f"whole_chunks and final_states describe the scan, and not the {cls.PREFIX}.")

    @classmethod
    def declarable(cls) -> dict[str, tuple[str, ...]]:
        """Return the options that each word of a declaration stands for."""
        return {option: (option,) for option in cls.OPTIONS} | cls.ARGUMENTS | cls.KINDS | {MIXED: tuple(cls.MIXES)}

    def simpler(self) -> Iterator[Self]:
        """What to try in place of a failing case, boldest first. Some may have a flaw, or equal this one."""
        yield self.but(options=frozenset())
        yield from (self.but(options=self.options - {option}) for option in self._option_words())
        for size in self.SIZES.values():
            value = getattr(self, size)
            smaller = (1, 2, value // 8, value // 2, value * 3 // 4, value * 15 // 16, value - 1)
            yield from (self.but(**{size: each}) for each in dict.fromkeys(smaller) if 0 < each < value)
        yield from (self.but(seed=seed) for seed in (0, 1) if seed < self.seed)

    @classmethod
    def parse(cls, name: str) -> Self:
        case = cls.spelled(name)
        if flaw := case.flaw():
            raise cls._refusal(name, flaw)
        return case

    @classmethod
    def spelled(cls, name: str) -> Self:
        """Return the case that a name spells, which may have a flaw."""
        values: dict[str, Any] = {}
        words = name.strip().removeprefix(f"{cls.PREFIX}-" if cls.PREFIX else "").split("-")
        for word in (word for word in words if word not in cls.OPTIONS):
            if not (read := cls._read(word)):
                raise cls._refusal(name, f"has the unknown part {word!r}")
            if read[0] in values:
                raise cls._refusal(name, f"gives its {read[0]} twice")
            values[read[0]] = read[1]
        if missing := [field for field in cls.required() if field not in values]:
            raise cls._refusal(name, f"lacks its {' and '.join(missing)}")
        return cls(**values, options=frozenset(words).intersection(cls.OPTIONS))

    @classmethod
    def _refusal(cls, name: str, why: str) -> CannotJudgeError:
        return CannotJudgeError(f"The case {name!r} {why}. A name looks like {cls.EXAMPLE}.")

    @classmethod
    def required(cls) -> list[str]:
        """Return the sizes and words that have no default."""
        return [field for field in (*cls.SIZES.values(), *cls.WORDS) if field not in cls._defaults()]

    @classmethod
    def _read(cls, word: str) -> tuple[str, Any] | None:
        """The field that a word gives, and its value."""
        numbered = cls.SIZES | {"s": "seed"}
        if (number := re.fullmatch(r"([a-z_]+)([0-9]{1,12})", word)) and number[1] in numbered:
            return numbered[number[1]], int(number[2])
        return next(((field, word) for field, values in cls.WORDS.items() if word in values), None)

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {field.name: field.default for field in fields(cls) if isinstance(field.default, int | str)}

    def _words(self) -> Iterator[str]:
        defaults = self._defaults()
        if self.PREFIX:
            yield self.PREFIX
        for letter, field in [*self.SIZES.items(), *(("", field) for field in self.WORDS)]:
            if getattr(self, field) != defaults.get(field):
                yield f"{letter}{getattr(self, field)}"
        yield from self._option_words()
        if self.seed:
            yield f"s{self.seed}"

    def _option_words(self) -> list[str]:
        return [option for option in self.OPTIONS if option in self.options]


@dataclass(frozen=True, kw_only=True)
class GradientCase(NamedCase):
    """What the cases of an operator's gradients add to those of its forward pass: which inputs require grad."""

    DIFFERENTIABLE: ClassVar[dict[str, tuple[str, ...]]]  # an input: the options that pass it, unless all cases do

    only: tuple[str, ...] = ()  # the inputs that require grad ("only.x.dt_bias"), if not all do

    @property
    def differentiable(self) -> tuple[str, ...]:
        inputs = self.DIFFERENTIABLE.items()
        return tuple(name for name, words in inputs if not words or self.options.intersection(words))

    @property
    def wanted(self) -> tuple[str, ...]:
        return self.only or self.differentiable

    def flaw(self) -> str | None:
        if absent := [name for name in self.only if name not in self.differentiable]:
            return f"asks for the gradient of {absent[0]}, which is none of {', '.join(self.differentiable)}"
        return super().flaw()

    def but(self, **changes: Any) -> Self:
        case = super().but(**changes)
        only = tuple(name for name in case.differentiable if name in case.only)
        return replace(case, only=() if only == case.differentiable else only)

    def narrowed(self, declared: Any) -> Self:
        case = super().narrowed(declared)
        offered = self.DIFFERENTIABLE if declared.gradients is None else declared.gradients
        return case.but(only=[name for name in case.wanted if name in offered] or offered)

    def obeys(self, declared: Any) -> bool:
        return super().obeys(declared) and (declared.gradients is None or set(self.wanted) <= set(declared.gradients))

    @classmethod
    def check_declaration(cls, declared: Any) -> None:
        super().check_declaration(declared)
        for name in declared.gradients or ():
            known_name(name, cls.DIFFERENTIABLE)

    def simpler(self) -> Iterator[Self]:
        yield self.but(only=())
        yield from super().simpler()

    @classmethod
    def parse(cls, name: str) -> Self:
        return super().parse(name).but()  # which puts `only` in order

    @classmethod
    def _read(cls, word: str) -> tuple[str, Any] | None:
        first, *names = word.split(".")
        return ("only", tuple(dict.fromkeys(names))) if first == "only" and names else super()._read(word)

    def _option_words(self) -> list[str]:
        return [*super()._option_words(), *[".".join(("only", *self.only))] * bool(self.only)]


def known_name(name: str, known: Iterable[str]) -> str:
    if name not in known:
        raise CannotJudgeError(f"The declaration names {name!r}, which is none of {', '.join(known)}.")
    return name


def ungrouped(heads: int, groups: int) -> str | None:
    """Return the flaw of a case whose groups do not divide its heads."""
    return f"has {groups} groups, which does not divide its {heads} heads" if heads % groups else None


C = TypeVar("C", bound=NamedCase)


def cases_of(kind: type[C], *names: str) -> list[C]:
    return [kind.parse(name) for name in names]


def names_of(kind: type[NamedCase], *names: str) -> list[str]:
    """Return each name as its case spells it, with its prefix."""
    return [case.name for case in cases_of(kind, *names)]
