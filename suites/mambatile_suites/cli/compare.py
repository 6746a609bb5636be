"""`mambatile compare`: judge one run file against another."""

from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.baselines import Baseline
from mambatile_suites.gate.comparison import comparison_with
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import accept_command
from mambatile_suites.report.terminal import print_verdict

DEFAULT_THRESHOLD = "3%"
THRESHOLD_HELP = "The slowdown that fails: a fraction (0.05) or a percentage (5%)."
Threshold = Annotated[str, typer.Option(metavar="SHARE", help=THRESHOLD_HELP)]


def parse_threshold(text: str) -> float:
    number, is_percentage = text.strip().removesuffix("%"), text.strip().endswith("%")
    try:
        value = float(number) / (100 if is_percentage else 1)
    except ValueError:
        value = 0
    # A bare 5 is far more likely to mean 5% than 500%, and as 500% it would let everything pass.
    if not 0 < value < (100 if is_percentage else 1):
        raise CannotJudgeError(
            f"--threshold is {text!r}. Give a fraction between 0 and 1, such as 0.05, or a percentage, such as 5%."
        )
    return value


def command(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="The baseline, or any earlier run file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The run file to judge.")],
    threshold: Threshold = DEFAULT_THRESHOLD,
    verbose: options.Verbose = False,
) -> Status:
    """Judge a run against a baseline: time, peak memory, eager time and error."""
    share = parse_threshold(threshold)
    baseline, run = Baseline(base, read_run(base)), read_run(new)
    verdict = comparison_with(baseline, share).judge(run, accept_command(new))
    print_verdict(run, verdict, verbose)
    return verdict.status
