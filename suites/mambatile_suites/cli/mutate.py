"""`mambatile mutate`: would the check notice a fault in our kernels?"""

import importlib.util
from typing import Annotated

import typer

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.kernel_checks.mutation.score import listed, score

Count = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="A random sample of this size.", show_default="all")
]
Only = Annotated[str, typer.Option(metavar="TEXT", help="Only the mutants whose name contains this.")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Another seed takes another sample.")]


def command(mutants: Count = None, only: Only = "", seed: Seed = 0) -> Status:
    """Plant one small fault at a time in the kernels' source, and run the check's cases on the interpreter."""
    if not importlib.util.find_spec("mutmut"):
        raise CannotJudgeError("mutmut is not installed. Run `nox -s mutate`, or: pip install 'mutmut>=3.10'")
    from mambatile_suites.kernel_checks.mutation.run import run

    status, lines = score(
        run(mutants, seed, only, listed("test")), listed("equivalent"), is_whole=not mutants and not only
    )
    print(*lines, sep="\n")
    return status
