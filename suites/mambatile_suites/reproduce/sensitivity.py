"""How the ratio moves with what a headline leaves unsaid: the timer, the chunk size and the shapes."""

from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean, median

from mambatile_suites.core.claim import BENCHMARK
from mambatile_suites.gate.findings import fault
from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.wording import duration
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.report.speed import speedup
from mambatile_suites.report.tables import NONE, Table
from mambatile_suites.reproduce.evidence import AUTO, CHUNKS, MAMBA_SSM, MODELS, NAMES, PUBLISHED, TILEGYM, Evidence
from mambatile_suites.reproduce.ratios import Points, points_of, times

Clock = Callable[[Measurement], float | None]


def device_time(each: Measurement) -> float:
    return median(each.seconds)


def kernel_time(each: Measurement) -> float:
    return sum(each.details.kernel_seconds.values())


def eager_time(each: Measurement) -> float | None:
    return each.details.loop_seconds


def ratios(of: Points, over: Points, clock: Clock = device_time) -> dict[Case, float]:
    pairs = {case: (clock(each), clock(over[case])) for case, each in of.items() if speedup(each, over.get(case))}
    return {case: theirs / ours for case, (ours, theirs) in pairs.items() if ours and theirs}


def at_chunk(points: Points, chunk_size: int) -> Points:
    return {case: each for case, each in points.items() if case.chunk_size == chunk_size}


def at_best_chunk(points: Points) -> Points:
    """Under the name of the case with the published chunk size."""
    slowest_first = sorted(points.items(), key=lambda pair: -device_time(pair[1]))
    return {replace(case, chunk_size=BENCHMARK.chunk_size): each for case, each in slowest_first if not fault(each)}


def overview(evidence: Evidence) -> Table:
    def row(title: str, run: Run, clock: Clock = device_time, pick: Callable[[Points], Points] = dict) -> list[str]:
        over = pick(points_of(run, MAMBA_SSM))
        return [title, *(_spread(ratios(pick(points_of(run, impl)), over, clock)) for impl in (TILEGYM, AUTO))]

    rows = [
        row("Device time, as above", evidence[PUBLISHED]),
        row("The kernels' own times, summed", evidence[PUBLISHED], kernel_time),
        row("Eager calls, back to back", evidence[PUBLISHED], eager_time),
    ]
    if chunks := evidence.get(CHUNKS):
        size = BENCHMARK.chunk_size
        rows.append(row(f"Fewer points, at chunk {size}", chunks, pick=lambda points: at_chunk(points, size)))
        rows.append(row("Those, each side at its best chunk", chunks, pick=at_best_chunk))
    if models := evidence.get(MODELS):
        rows.append(row("Model shapes", models))
    return Table("", ["Speed-up over mamba_ssm", NAMES[TILEGYM], NAMES[AUTO]], "lrr", rows)


def chunk_table(run: Run) -> Table:
    sizes = sorted({case.chunk_size for case in points_of(run, MAMBA_SSM)})
    rows = []
    for impl in (MAMBA_SSM, TILEGYM):
        points = points_of(run, impl)
        for case in at_best_chunk(points):
            found = (points.get(replace(case, chunk_size=size)) for size in sizes)
            cells = [duration(device_time(each)) if each and not fault(each) else NONE for each in found]
            rows.append(((case.dstate, case.length), [NAMES[impl], *cells]))
    columns = ["dstate", "Length", "Kernels", *(f"Chunk {size}" for size in sizes)]
    ordered = [[*map(str, point), *cells] for point, cells in sorted(rows, key=lambda each: each[0])]
    return Table("", columns, "rrl" + "r" * len(sizes), ordered)


def _spread(found: dict[Case, float]) -> str:
    values = found.values()
    if not values:
        return NONE
    return f"{times(geometric_mean(values))} ({times(min(values))} to {times(max(values))}, {len(values)} points)"
