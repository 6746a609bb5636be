"""`mambatile check`: are the numbers right?"""

from typing import Annotated

import typer

from mambatile_suites.cases.case import Case
from mambatile_suites.cli import options
from mambatile_suites.equivalence.display import print_check
from mambatile_suites.machine import usable_device
from mambatile_suites.stacks.current import current_stack, stack_lines
from mambatile_suites.status import Status


def command(
    impls: options.Impls = None,
    cases: options.Cases = None,
    examples: options.Examples = options.EXAMPLES,
    seed: options.Seed = 0,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="For one case.")] = options.CASE_SECONDS,
    require_gpu: options.RequireGpu = False,
) -> Status:
    """Compare outputs and final states with the float64 scan and with Triton, on fixed and random cases."""
    chosen = [Case.parse(name) for name in dict.fromkeys(cases or [])]
    device = usable_device(require_gpu)
    from mambatile_suites.equivalence.suite import Request, check

    print(*stack_lines(current_stack()), sep="\n", flush=True)
    step, results = check(Request(list(dict.fromkeys(impls or [])), chosen, examples, seed, timeout), device)
    print_check(step, results)
    return Status(step.status)
