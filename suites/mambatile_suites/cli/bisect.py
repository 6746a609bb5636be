"""`mambatile bisect`: which commit made it slower, or wrong?"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.core import project
from mambatile_suites.core.status import Status
from mambatile_suites.gate.wording import one_line
from mambatile_suites.versus import bisection
from mambatile_suites.versus.sides import Code, bench_options


def command(
    good: Annotated[str, typer.Argument(metavar="GOOD", help="A git revision that is right and fast.")],
    bad: Annotated[str, typer.Argument(metavar="BAD", help="A later one that is slower or wrong.")] = "HEAD",
    impls: options.Impls = None,
    operators: options.Operators = None,
    declared: options.Declared = None,
    grid: options.Grid = None,
    cases: options.Cases = None,
    source: options.Source = None,
    build: options.Build = None,
    threshold: Threshold = DEFAULT_THRESHOLD,
    require_gpu: options.RequireGpu = False,
) -> Status:
    """Find the first commit that is slower than GOOD, or wrong, in temporary clones. Exit status 0: it was found."""
    share, (first, last) = parse_threshold(threshold), bisection.ends(good, bad)
    code = Code(list(map(project.current().name_of, impls or [])), source or [], build)
    bench = bench_options(impls or [], grid, cases or [], operators or [], " ".join(declared or []))
    with tempfile.TemporaryDirectory() as folder:
        judge = bisection.Judge(code, bench + ["--require-gpu"] * require_gpu, share, Path(folder, "good.json"))
        judge.measure_the_good(first)
        found = [one_line(bisection.title_of(commit)) for commit in bisection.search(first, last, judge.answer)]
    if len(found) > 1:
        print("Some commits cannot be judged, so the first bad one is any of:", *found, sep="\n  ")
        return Status.CANNOT_JUDGE
    print(f"The first bad commit is {found[0]}")
    return Status.PASSED
