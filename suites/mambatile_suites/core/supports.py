"""What an implementation declares that it takes, and moving a case inside that."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from mambatile_suites.core.case import DTYPES, GradientCase, NamedCase, known_name
from mambatile_suites.core.status import CannotJudgeError

C = TypeVar("C", bound=NamedCase)
F = TypeVar("F", bound=Callable[..., Any])
ATTRIBUTE = "mambatile_supports"
ANY_SIZE = range(1, 2**40)
NEIGHBOURS = 600  # how many other values of one size are tried, to mend a case
SWITCHES = ("deterministic", "tf32", "whole_chunks", "final_states", "final_gradient", "cpu")
LISTS = ("dtypes", "options", "without", "gradients")


@dataclass(frozen=True)
class Supports:
    """Made by `supports`. As a decorator, it attaches itself to a function."""

    dtypes: tuple[str, ...] = tuple(DTYPES)
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # each in rising order
    options: tuple[str, ...] | None = None
    without: tuple[str, ...] = ()
    where: Callable[[Any], bool] | None = None
    whole_chunks: bool = False
    final_states: bool = True
    deterministic: bool = True
    tf32: bool = True
    gradients: tuple[str, ...] | None = None  # None: every input has one
    final_gradient: bool = True
    cpu: bool = True  # whether it takes CPU tensors, if only under an interpreter

    def __call__(self, function: F) -> F:
        setattr(function, ATTRIBUTE, self)
        return function

    def allows(self, case: NamedCase) -> bool:
        return self._moved(case) == case and self._related(case)

    def fit(self, case: C) -> C | None:
        """The nearest case that is allowed, if one is near."""
        if self.gradients == () and isinstance(case, GradientCase):  # none of its thousands of neighbours would do
            return None
        fitted: C | None = self._moved(case)
        for is_right in (lambda each: not each.flaw(), lambda each: not each.flaw() and self._related(each)):
            fitted = fitted and next(filter(is_right, self._neighbours(fitted)), None)
        return fitted

    def check(self, kind: type[NamedCase]) -> None:
        """Refuse names that this operator's cases do not have."""
        for size in self.sizes:
            known_name(size, [*kind.SIZES.values(), *LISTS, *SWITCHES])
        self.excluded(kind)
        kind.check_declaration(self)

    def _moved(self, case: C) -> C:
        sizes = {size: next(_by_distance(values, getattr(case, size))) for size, values in self.sizes.items()}
        dtype = case.dtype if case.dtype in self.dtypes else self.dtypes[case.seed % len(self.dtypes)]
        return case.but(dtype=dtype, options=case.options - self.excluded(type(case)), **sizes).narrowed(self)

    def _neighbours(self, case: C) -> Iterator[C]:
        yield case
        for size in sorted(case.SIZES.values(), key=lambda size: size != case.SCALE):
            values = _by_distance(self.sizes.get(size, ANY_SIZE), getattr(case, size))
            yield from (case.but(**{size: value}) for value in itertools.islice(values, NEIGHBOURS))

    def _related(self, case: Any) -> bool:
        return case.obeys(self) and (not self.where or self.where(case))

    def excluded(self, kind: type[NamedCase]) -> set[str]:
        """Return the options that no case may have."""
        meanings = kind.declarable()

        def words(names: Iterable[str]) -> set[str]:
            return {word for name in names for word in meanings[known_name(name, meanings)]}

        return words(self.without) | (set() if self.options is None else words(kind.ARGUMENTS) - words(self.options))


def supports(
    *,
    dtypes: Iterable[object] = tuple(DTYPES),
    options: Iterable[str] | None = None,
    without: Iterable[str] = (),
    where: Callable[[Any], bool] | None = None,
    whole_chunks: bool = False,
    final_states: bool = True,
    deterministic: bool = True,
    tf32: bool = True,
    gradients: bool | Iterable[str] = True,
    final_gradient: bool = True,
    **sizes: int | Iterable[int],
) -> Supports:
    """Declare what a kernel takes. Every case is then moved to the nearest one inside that.

    Args:
        dtypes: of x, as torch dtypes or by name.
        options: the only optional arguments that it takes, such as "D" and "initial_states".
        without: arguments, words of a case's name, "views", "overflow" or "mixed_dtypes" that it does not take.
        where: any other condition on a case.
        whole_chunks: whether chunk_size must divide the length.
        final_states: whether it can return the final state.
        deterministic: whether the same inputs give the same bits.
        tf32: whether its matmuls may be tf32. If not, float32 is held to far more digits.
        gradients: whether it has a backward pass, or the only inputs that get a gradient, such as "x" and "dt".
        final_gradient: whether gradients flow from the final state too.
        sizes: the values of the operator's sizes, such as the scan's headdim: a number, list or range.
    """
    spellings = {spelling: short for short, long in DTYPES.items() for spelling in (short, long)}
    short = tuple(spellings[known_name(str(dtype).removeprefix("torch."), spellings)] for dtype in listed(dtypes))
    if not short:
        raise CannotJudgeError(f"The declaration has no dtype. Choose from {', '.join(DTYPES)}.")
    return Supports(
        short,
        {size: _rising(size, values) for size, values in sizes.items()},
        None if options is None else listed(options),
        listed(without),
        where,
        whole_chunks,
        final_states,
        deterministic,
        tf32,
        None if gradients is True else listed(gradients or ()),
        final_gradient,
    )


def declared_by(function: object) -> Supports:
    declared: Supports = getattr(function, ATTRIBUTE, Supports())
    return declared


def parse_supports(text: str) -> Supports:
    """From `dtypes=bf16,fp16 headdim=64,128 length=128:4096:128 deterministic=false`. A range includes its end."""
    declared: dict[str, Any] = {}
    for item in text.split():
        key, _, value = item.partition("=")
        try:
            if key in SWITCHES or (key == "gradients" and value.lower() in ("true", "false")):
                declared[key] = {"true": True, "false": False}[value.lower()]
            elif key in LISTS:
                declared[key] = list(filter(None, value.split(",")))
            elif ":" in value:
                first, last, *step = map(int, value.split(":"))
                declared[key] = range(first, last + 1, *step)
            else:
                declared[key] = [int(number) for number in value.split(",")]
            if key == "where":
                raise KeyError(key)
        except (KeyError, TypeError, ValueError):
            raise CannotJudgeError(
                f"--supports has {item!r}. Write, for example: dtypes=bf16,fp16 headdim=64,128 length=128:4096:128 "
                "without=z,views deterministic=false"
            ) from None
    cpu = declared.pop("cpu", True)
    return replace(supports(**declared), cpu=cpu)


def listed(values: Any) -> tuple[Any, ...]:
    """One value may stand wherever a list may."""
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)


def _rising(size: str, values: int | Iterable[int]) -> Sequence[int]:
    if isinstance(values, range) and values.step > 0:
        rising: Sequence[int] = values[values.start == 0 :]
    else:
        rising = sorted(listed(values)) if all(type(each) is int for each in listed(values)) else []
    if not rising or rising[0] < 1:
        raise CannotJudgeError(f"The declaration has {size}={values!r}. Give whole numbers from 1 up.")
    return rising


def _by_distance(values: Sequence[int], target: int) -> Iterator[int]:
    above = bisect.bisect_left(values, target)
    below = above - 1
    while below >= 0 or above < len(values):
        if below < 0 or (above < len(values) and values[above] - target <= target - values[below]):
            yield values[above]
            above += 1
        else:
            yield values[below]
            below -= 1
