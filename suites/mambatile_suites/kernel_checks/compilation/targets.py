"""What the compile check compiles: each kernel of each case, for each target."""

from typing import NamedTuple

from mambatile_suites.core.status import CannotJudgeError

# By architecture, a card of that kind and its SMs: a policy may size its grid by them.
TARGETS = {80: ("A100", 108), 90: ("H100", 132), 100: ("B200", 148), 103: ("B300", 148), 120: ("RTX 5090", 170)}
MAIN_TARGET = 90  # the one that `mambatile run` compiles for: all five would take its whole time on two cores


class Row(NamedTuple):
    arch: int
    case: str
    kernel: str

    def __str__(self) -> str:
        return f"sm_{self.arch} {self.case} {self.kernel}"


def parse_targets(names: list[str]) -> list[int]:
    """No name means every target."""
    known = {f"sm_{arch}": arch for arch in TARGETS}
    if unknown := [name for name in names if name not in known]:
        raise CannotJudgeError(f"The target {unknown[0]!r} is none of {', '.join(known)}.")
    return [arch for name, arch in known.items() if name in names or not names]
