"""`mambatile check`: are the numbers right?"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mambatile_suites.check.display import print_check
from mambatile_suites.cli import options
from mambatile_suites.core.device import usable_device
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.stacks.current import current_stack, print_stack

Declared = Annotated[
    list[str] | None,
    typer.Option(
        "--supports", metavar="KEY=VALUES", help="What the kernel takes: 'dtypes=bf16 headdim=64,128 without=z,views'."
    ),
]
Operators = Annotated[
    list[str] | None,
    typer.Option("--operator", metavar="NAME", help="Repeatable.", show_default="scan and grad; all for mambatile"),
]
Keep = Annotated[
    Path | None,
    typer.Option(metavar="FILE", dir_okay=False, help="Replay this list of cases too, and add new failures."),
]
Timeout = Annotated[
    float | None, typer.Option(min=1, metavar="SECONDS", help="For one case.", show_default="180; 60 for plain PyTorch")
]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Processes.", show_default="one for each core")]
Configuration = Annotated[
    str | None, typer.Option(metavar="N|all", help="Run our scan in one, or each, of the policy's configurations.")
]


def command(
    impls: options.Impls = None,
    cases: options.Cases = None,
    examples: options.Examples = None,
    seed: options.Seed = 0,
    declared: Declared = None,
    operators: Operators = None,
    configuration: Configuration = None,
    keep: Keep = None,
    timeout: Timeout = None,
    workers: Workers = None,
    require_gpu: options.RequireGpu = False,
    verbose: options.Verbose = False,
) -> Status:
    """Hold implementations to the float64 reference, to Triton and to the properties, on fixed and random cases."""
    if cases and examples is not None:
        raise CannotJudgeError(
            "--case runs only the cases that it names, so --examples would draw none. Give one of them."
        )
    device = usable_device(require_gpu)
    from mambatile_suites.check.suite import CheckRequest, Interrupted, check
    from mambatile_suites.core import kept
    from mambatile_suites.core.registry import parse_case

    request = CheckRequest(
        impls=list(dict.fromkeys(impls or [])),
        cases=list(dict.fromkeys(map(parse_case, cases or []))),
        examples=examples,
        seed=seed,
        timeout=timeout,
        operators=operators or [],
        declared=" ".join(declared or []),
        kept=kept.read_kept(keep) if keep else [],
        workers=workers,
        configuration=_configuration(configuration),
    )
    print_stack(current_stack(), verbose)
    try:
        step, results = check(request, device)
    except Interrupted as so_far:
        step, results = so_far.step, so_far.results
    if keep and (new := kept.keep(keep, [each.failures[0].case for each in results if each.failures])):
        print(f"Added to {keep}: {', '.join(new)}")
    print_check(step, results, verbose)
    return Status(step.status)


def _configuration(text: str | None) -> int | Literal["all"] | None:
    if text is None or text.isdecimal():
        return None if text is None else int(text)
    if text != "all":
        raise CannotJudgeError(f"--configuration is {text!r}. Give a number, or all.")
    return "all"
