"""`mambatile init`: set a repository up, so that `mambatile run` needs no option there."""

from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.core.status import Status


def command(
    impls: Annotated[list[str], typer.Option("--impl", metavar="MODULE:FUNCTION", help="Your kernel. Repeatable.")],
    operators: options.Operators = None,
    declared: options.Declared = None,
    source: options.Source = None,
    action: Annotated[
        str | None,
        typer.Option(
            metavar="OWNER/REPOSITORY@COMMIT",
            help="Where the workflow finds mambatile on GitHub.",
            show_default="where pip installed it from",
        ),
    ] = None,
) -> Status:
    """Write a project's settings, a starter grid and a GitHub workflow. Nothing that exists is replaced."""
    from mambatile_suites.scaffold.files import write_all

    for line in write_all(impls, operators or [], " ".join(declared or []), source or [], action):
        print(line)
    print('Next: mambatile run, and then mambatile accept --reason "first run".')
    return Status.PASSED
