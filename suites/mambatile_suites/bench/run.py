"""The job of `run` and `bench`: plan, check, compile and time, with a truthful run file at every moment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mambatile.runtime.workers import Worker
from mambatile_suites.bench.job import BenchRequest, Job
from mambatile_suites.bench.timer import Timer
from mambatile_suites.core import project
from mambatile_suites.core.device import usable_device
from mambatile_suites.core.replacing import previous_of
from mambatile_suites.core.status import Status
from mambatile_suites.gate.baselines import Baseline
from mambatile_suites.gate.comparison import Comparison, comparison_with
from mambatile_suites.gate.model import CHECK, Checked, Stage
from mambatile_suites.gate.resume import read_earlier, with_earlier_checks
from mambatile_suites.gate.runfile import read_run, rewrite_header
from mambatile_suites.stacks.current import current_stack, print_stack

if TYPE_CHECKING:
    import torch

Check = Callable[["torch.device", Job, Sequence[Callable[[Worker], object]]], tuple[list[Stage], list[Checked]]]
UNFINISHED = Stage(CHECK, Status.CANNOT_JUDGE, "it was interrupted. To go on: mambatile run --resume")


@dataclass(frozen=True)
class Measured:
    baseline: Baseline | None
    comparison: Comparison
    finished: bool  # False after an interruption


def measure(
    request: BenchRequest,
    *,
    require_gpu: bool,
    resume: bool,
    verbose: bool,
    check: Check | None = None,
    threshold: float | None = None,
) -> Measured:
    """Write the run file. With a `threshold`, each case that is slower or inconclusive by it is measured again.

    The caller has moved the last run file aside.
    """
    if request.lookup.file and request.lookup.file.resolve() == request.out.resolve():
        request = replace(request, lookup=replace(request.lookup, file=previous_of(request.out)))
    project.offer(request.operators)
    with Timer() as timer:
        device = usable_device(require_gpu)
        from mambatile_suites.bench import process
        from mambatile_suites.bench.plan import plan
        from mambatile_suites.bench.precompile import compile_tasks, precompile

        stack = current_stack()
        print_stack(stack, verbose)
        job, baseline = plan(request, device, stack)
        comparison = comparison_with(baseline, threshold, request.options())
        earlier = read_earlier(previous_of(job.out), job.header) if resume else None
        header = with_earlier_checks(job.header, earlier)
        process.write_start(job, earlier)

        if check and header.shard and header.shard.index > 1:
            print(
                "The equivalence suite is left to shard 1. Each benchmark's output is still checked here.", flush=True
            )
        elif check and any(step.status == Status.FAILED for step in header.steps):
            print("This code has failed its check, which is not run again: a race may not recur.", flush=True)
        elif check:
            rewrite_header(job.out, replace(read_run(job.out).header, checked=[], steps=[UNFINISHED]))
            steps, checked = check(device, job, compile_tasks(process.unfinished(job, earlier), device))
            header = replace(header, checked=checked, steps=steps)
            rewrite_header(job.out, replace(read_run(job.out).header, checked=checked, steps=steps))
        job = replace(job, header=header)

        precompile(process.unfinished(job, earlier), device)
        finished = process.time_job(job, device, timer, earlier)
        comparison.store(job.out)
        if finished and threshold is not None:
            finished = process.measure_again(job, comparison.judge(read_run(job.out)).suspects, device, timer)
    return Measured(baseline, comparison, finished)
