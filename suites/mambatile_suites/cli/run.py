"""`mambatile run`: the whole job. Check, bench, compare and report."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mambatile_suites.cli import options
from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.compilation.step import compile_step
from mambatile_suites.equivalence.display import print_check
from mambatile_suites.gate.merge import replace_measurements
from mambatile_suites.gate.model import Checked, Step
from mambatile_suites.gate.required import require_baseline_in
from mambatile_suites.gate.runfile import DEFAULT_RUN, read_run
from mambatile_suites.gate.verdict import Verdict, accept_command, judge
from mambatile_suites.gate.wording import listed
from mambatile_suites.machine import usable_device
from mambatile_suites.report import write_reports
from mambatile_suites.report.terminal import print_verdict
from mambatile_suites.stacks.current import current_stack, stack_lines
from mambatile_suites.status import Status

if TYPE_CHECKING:
    from mambatile_suites.benchmarks.job import Job


def command(
    impls: options.Impls = None,
    grid: options.Grid = None,
    cases: options.Cases = None,
    shard: options.Shard = None,
    out: options.OutFolder = DEFAULT_RUN.parent,
    baselines: options.Baselines = None,
    baseline: options.Baseline = None,
    baseline_stack: options.BaselineStack = None,
    threshold: Threshold = DEFAULT_THRESHOLD,
    tuned: options.Tuned = False,
    examples: options.Examples = options.EXAMPLES,
    seed: options.Seed = 0,
    require_gpu: options.RequireGpu = False,
    require_baseline: options.RequireBaseline = False,
) -> Status:
    """Check the numbers, time the kernels against the peers and the baseline, and write the reports.

    With no GPU the kernels are interpreted and compiled, and their speed is not measured.
    """
    share, device = parse_threshold(threshold), usable_device(require_gpu)
    from mambatile_suites.benchmarks import plan, process
    from mambatile_suites.equivalence import suite

    stack, path, named = current_stack(), out / DEFAULT_RUN.name, list(dict.fromkeys(impls or []))
    print(*stack_lines(stack), sep="\n", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    request = plan.Request(named, grid, cases or [], baselines, baseline, tuned, path, shard, baseline_stack)
    job, base = plan.plan(request, device, stack)

    steps, checked = list[Step](), list[Checked]()
    if job.header.shard and job.header.shard.index > 1:
        print("The equivalence suite is left to shard 1. Each benchmark's output is still checked here.", flush=True)
    else:
        step, checked = suite.check(suite.Request(named, [], examples, seed, options.CASE_SECONDS), device)
        print_check(step, checked)
        steps.append(step)
        if device.type == "cpu" and not named:  # on a GPU the kernels are about to be compiled for real
            steps.append(compile_step(baselines))

    process.precompile(job.entries, device)
    process.time_job(replace(job, header=replace(job.header, checked=checked, steps=steps)))
    _measure_suspects_again(job, judge(read_run(path), base, share))
    if require_baseline:
        require_baseline_in(path, base, accept_command(path, baselines), baseline_stack)

    run = read_run(path)
    verdict = judge(run, base, share, accept=accept_command(path, baselines))
    written = write_reports(run, verdict, out)
    print_verdict(run, verdict)
    print(f"Wrote {', '.join(map(str, [path, *written]))}")
    return verdict.status


def _measure_suspects_again(job: "Job", verdict: Verdict) -> None:
    from mambatile_suites.benchmarks.process import time_job

    cases = {case for _, case in verdict.suspects}
    if not cases:
        return
    print(f"Measuring again, in a new process: {listed(sorted(cases))}", flush=True)
    # The peers run again too: they take turns with the suspect, and show whether the machine has moved.
    with tempfile.TemporaryDirectory() as folder:
        second = Path(folder, job.out.name)
        time_job(replace(job, entries=[entry for entry in job.entries if entry.case.name in cases], out=second))
        replace_measurements(job.out, second)
