"""`mambatile versus`: two commits or two environments, interleaved on one card."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.core import project
from mambatile_suites.core.replacing import replacing
from mambatile_suites.core.status import Status
from mambatile_suites.gate.runfile import DEFAULT_RUN
from mambatile_suites.gate.verdict import REPLAY_OUT, judge
from mambatile_suites.report import publish, report_paths
from mambatile_suites.versus.resources import compare_resources, compare_usage
from mambatile_suites.versus.sides import HERE, OURS, Code, bench_options, open_side, take_turns

SIDE = "A git revision, a virtual environment's folder, or . for the working tree in this environment."


def command(
    base: Annotated[str, typer.Argument(metavar="BASE", help=SIDE)],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Likewise.")] = HERE,
    impls: options.Impls = None,
    operators: options.Operators = None,
    declared: options.Declared = None,
    grid: options.Grid = None,
    cases: options.Cases = None,
    source: options.Source = None,
    build: options.Build = None,
    threshold: Threshold = DEFAULT_THRESHOLD,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="For each turn's run file and the reports.")
    ] = DEFAULT_RUN.parent / "versus",
    require_gpu: options.RequireGpu = False,
    verbose: options.Verbose = False,
) -> Status:
    """Judge NEW against BASE with no stored baseline: versions, speed, error and compiled resources."""
    here = project.current()
    code = Code(list(map(here.name_of, impls or [])), source or [], build)
    bench = bench_options(impls or [], grid, cases or [], operators or [], " ".join(declared or []))
    bench += ["--require-gpu"] * require_gpu

    with replacing(*report_paths(out)), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        share = parse_threshold(threshold)
        sides = open_side(base, Path(scratch, "base"), code), open_side(new, Path(scratch, "new"), code)
        before, after = take_turns(sides, bench, out)
        step = compare_usage(after, before)
        if step is None and OURS in code.modules(here):
            step = compare_resources(sides, after.header.device)
        if step:
            after = replace(after, header=replace(after.header, steps=[step]))
            print(*step.notes, sep="\n")
        again = [*(each for each in bench if each.startswith(("--operator", "--supports"))), *code.options()]
        verdict = judge(after, before, share, replay=["mambatile", "versus", base, new, *again, *REPLAY_OUT])
        return publish(after, replace(verdict, accept_command=None), out, verbose)
