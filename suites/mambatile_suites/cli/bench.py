"""`mambatile bench`: measure, and write a run file."""

from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.bench.job import BenchRequest
from mambatile_suites.bench.run import measure
from mambatile_suites.cli import options
from mambatile_suites.core.replacing import replacing
from mambatile_suites.core.status import Status
from mambatile_suites.gate.baselines import Lookup
from mambatile_suites.gate.runfile import DEFAULT_RUN, read_run
from mambatile_suites.gate.verdict import accept_command, judge
from mambatile_suites.report import report_paths
from mambatile_suites.report.terminal import print_times, print_verdict


def command(
    impls: options.Impls = None,
    grid: options.Grid = None,
    cases: options.Cases = None,
    shard: options.Shard = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The run file to write.")] = DEFAULT_RUN,
    baselines: options.Baselines = None,
    baseline: options.Baseline = None,
    baseline_stack: options.BaselineStack = None,
    tuned: options.Tuned = False,
    resume: options.Resume = False,
    require_gpu: options.RequireGpu = False,
    operators: options.Operators = None,
    declared: options.Declared = None,
    verbose: options.Verbose = False,
) -> Status:
    """Check and time each case. The baseline only lends its configurations: `compare` and `run` judge the speed."""
    # The reports beside a run.json are on the run that this one replaces.
    with replacing(out, *(report_paths(out.parent) if out.name == DEFAULT_RUN.name else [])):
        lookup = Lookup(baselines, baseline, baseline_stack)
        request = BenchRequest(
            impls or [], grid, cases or [], lookup, tuned, out, shard, operators or [], " ".join(declared or [])
        )
        measure(request, require_gpu=require_gpu, resume=resume, verbose=verbose)
    run = read_run(out)
    verdict = judge(run, None, accept=accept_command(out, baselines))
    print(f"Wrote {out}")
    if not verbose:
        print_times(run)
    print_verdict(run, verdict, verbose)
    return verdict.status
