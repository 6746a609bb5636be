"""What the compile check compiles: each kernel of each case, for each target."""

from typing import NamedTuple

from mambatile_suites.status import CannotJudgeError

# By architecture, a card of that kind and its multiprocessors: a policy may size its grid by them.
TARGETS = {80: ("A100", 108), 90: ("H100", 132), 100: ("B200", 148), 103: ("B300", 148), 120: ("RTX 5090", 170)}
MAIN_TARGET = 90  # the one that `mambatile run` compiles for: all five would take its whole time on two cores
THREE, BOTH, FUSED = ("three-kernel",), ("three-kernel", "fused"), ("fused",)
CASES = {  # of the scan, with the backends that are compiled
    "b4-l16384-h8-n64-bf16-D-init": THREE,  # the published grid's smallest state
    "b4-l16384-h8-n512-bf16-D-init": THREE,  # and its largest, which is the first to spill
    "b2-l3001-h24-n128-c256-bf16-Dp-z-bias-softplus": BOTH,  # Mamba-2 130M, at a length that no tile divides
    "b2-l2048-h8-n64-fp32-D": THREE,  # tf32 products
    "b4-l16384-h8-n128-fp16-D-init": THREE,  # float16 and tf32 products together
    "b1-l16384-h24-n64-bf16-D-init-packed-varlen": FUSED,  # packed sequences and their states
}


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
