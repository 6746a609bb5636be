"""`mambatile run`: the whole job. Check, bench, compare and report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mambatile_suites.bench.job import BenchRequest, Job
from mambatile_suites.bench.run import measure
from mambatile_suites.check.display import print_check, print_summary
from mambatile_suites.cli import options
from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.core.replacing import replacing
from mambatile_suites.core.status import Status
from mambatile_suites.gate.baselines import Lookup
from mambatile_suites.gate.comparison import require_baseline_in
from mambatile_suites.gate.model import Checked, Stage
from mambatile_suites.gate.runfile import DEFAULT_RUN, read_run
from mambatile_suites.gate.verdict import accept_command
from mambatile_suites.kernel_checks.compilation.step import compile_step
from mambatile_suites.report import publish, report_paths
from mambatile_suites.versus import confirmation
from mambatile_suites.versus.sides import bench_options

if TYPE_CHECKING:
    import torch

    from mambatile_suites.check.suite import Task


def command(
    impls: options.Impls = None,
    operators: options.Operators = None,
    declared: options.Declared = None,
    grid: options.Grid = None,
    cases: options.Cases = None,
    shard: options.Shard = None,
    out: options.OutFolder = DEFAULT_RUN.parent,
    baselines: options.Baselines = None,
    baseline: options.Baseline = None,
    baseline_stack: options.BaselineStack = None,
    threshold: Threshold = DEFAULT_THRESHOLD,
    tuned: options.Tuned = False,
    resume: options.Resume = False,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Let a slower case take turns with the baseline's commit, and judge that.")
    ] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Leave the equivalence suite and the compile check out.")
    ] = False,
    examples: options.Examples = None,
    seed: options.Seed = 0,
    keep: options.Keep = None,
    require_gpu: options.RequireGpu = False,
    require_baseline: options.RequireBaseline = False,
    verbose: options.Verbose = False,
) -> Status:
    """Check the numbers, time the kernels against the peers and the baseline, and write the reports.

    With no GPU the kernels are interpreted and compiled, and their speed is not measured.
    """
    path, supports = out / DEFAULT_RUN.name, " ".join(declared or [])
    with replacing(path, *report_paths(out)):
        share, lookup = parse_threshold(threshold), Lookup(baselines, baseline, baseline_stack)
        request = BenchRequest(impls or [], grid, cases or [], lookup, tuned, path, shard, operators or [], supports)
        check = None if no_check else partial(_check, request, examples, seed, keep, verbose)
        done = measure(request, require_gpu=require_gpu, resume=resume, verbose=verbose, check=check, threshold=share)
        if done.finished and confirm and done.baseline:
            shared = bench_options([], grid, [], request.operators, supports)
            confirmation.confirm(path, done.comparison.judge(read_run(path)), shared, done.baseline.path)
        accept = accept_command(path, baselines)
        if require_baseline:
            require_baseline_in(path, done.comparison.base, accept)
        run = read_run(path)
        return publish(run, done.comparison.judge(run, accept), out, verbose)


def _check(
    asked: BenchRequest,
    examples: int | None,
    seed: int,
    keep: Path | None,
    verbose: bool,
    device: "torch.device",
    job: Job,
    extra: "Sequence[Task]",
) -> tuple[list[Stage], list[Checked]]:
    from mambatile_suites.check import suite
    from mambatile_suites.core import kept

    assert job.workload
    impls = [] if job.workload.is_ours else job.workload.subjects
    request = suite.CheckRequest(
        impls,
        [],
        examples,
        seed,
        options.CASE_SECONDS,
        operators=asked.operators,
        timed=job.workload.operators,
        declared=asked.declared,
        kept=kept.users(keep),
        budgeted=not (impls or asked.operators or asked.declared) and examples is None,
    )
    try:
        step, checked = suite.check(request, device, extra)
    except suite.Interrupted as so_far:
        print_check(so_far.step, so_far.results, verbose)
        raise
    kept.add_to_users(keep, [each.failures[0].case for each in checked if each.failures])
    if verbose:
        print_check(step, checked, verbose)
    else:
        print_summary(step, verbose)
    if device.type == "cpu" and not impls:  # on a GPU the kernels are about to be compiled for real
        return [step, compile_step(asked.lookup.folder, verbose)], checked
    return [step], checked
