"""`mambatile check`: are the numbers right?"""

from typing import Annotated, Literal

import typer

from mambatile_suites.check.display import print_check
from mambatile_suites.cli import options
from mambatile_suites.core import project
from mambatile_suites.core.device import usable_device
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.stacks.current import current_stack, print_stack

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
    declared: options.Declared = None,
    operators: options.Operators = None,
    configuration: Configuration = None,
    keep: options.Keep = None,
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
    project.offer(operators or [])
    device = usable_device(require_gpu)
    from mambatile_suites.check.suite import CheckRequest, Interrupted, check
    from mambatile_suites.core import kept, registry, selection

    chosen = list(dict.fromkeys(map(registry.parse_case, cases or [])))
    request = CheckRequest(
        impls=selection.subjects(impls or [], [registry.operator_of(case).name for case in chosen] or operators or []),
        cases=chosen,
        examples=examples,
        seed=seed,
        timeout=timeout,
        operators=operators or [],
        declared=" ".join(declared or []),
        kept=kept.users(keep),
        workers=workers,
        configuration=_configuration(configuration),
    )
    print_stack(current_stack(), verbose)
    try:
        step, results = check(request, device)
    except Interrupted as so_far:
        step, results = so_far.step, so_far.results
    kept.add_to_users(keep, [each.failures[0].case for each in results if each.failures])
    print_check(step, results, verbose)
    return Status(step.status)


def _configuration(text: str | None) -> int | Literal["all"] | None:
    if text is None or text.isdecimal():
        return None if text is None else int(text)
    if text != "all":
        raise CannotJudgeError(f"--configuration is {text!r}. Give a number, or all.")
    return "all"
