"""The page on NVIDIA's claim."""

from collections.abc import Iterator
from statistics import median

from mambatile_suites.core.claim import ANNOUNCED, BENCHMARK, SOURCE
from mambatile_suites.gate.changes import provenance
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.wording import counted
from mambatile_suites.report import speed, tables
from mambatile_suites.report.markdown import escape, literal
from mambatile_suites.report.tables import NONE, Table
from mambatile_suites.reproduce import ablation, sensitivity, verdict
from mambatile_suites.reproduce.document import Block, Heading, Plot, speedup_plot
from mambatile_suites.reproduce.evidence import (
    ABLATION,
    AUTO,
    CHUNKS,
    MAMBA_SSM,
    MODELS,
    NAMES,
    PUBLISHED,
    REPEAT,
    THREE_KERNEL,
    TILEGYM,
    Evidence,
)
from mambatile_suites.reproduce.ratios import gain_in, points_of, times, with_interval

CONTENDERS = (TILEGYM, THREE_KERNEL, AUTO)
FAITHFUL = 1.05  # our three kernels stand for the published ones if they are no further from them
MOST_PROBLEMS = 10


def findings(evidence: Evidence, conclusion: verdict.Conclusion, threshold: float) -> Iterator[Block]:
    run = evidence[PUBLISHED]
    yield from _claim()
    yield from _conditions(run)
    yield from _measured(evidence, threshold)
    yield from _origin(evidence, threshold)
    yield from _sensitivity(evidence)
    if problems := conclusion.problems:
        yield Heading("Problems")
        more = [f"And {len(problems) - MOST_PROBLEMS} more."] * (len(problems) > MOST_PROBLEMS)
        yield [*map(escape, problems[:MOST_PROBLEMS]), *more]


def _claim() -> Iterator[Block]:
    announcement, grid = "the announcement", BENCHMARK
    shape = f"batch {grid.batch}, {grid.heads} heads, {counted(grid.groups, 'group')}, headdim {grid.headdim}"
    sweep = f"dstate {min(grid.dstates)} to {max(grid.dstates)}, length {min(grid.lengths)} to {max(grid.lengths)}"
    rows = [
        ["Range", f"{ANNOUNCED.range} as fast as mamba_ssm's Triton kernels", announcement],
        ["Of what", ANNOUNCED.measure, announcement],
        ["Hardware and stack", f"one {ANNOUNCED.gpu}; the rest is in the next table", announcement],
        ["Shape", f"{shape}, chunk {grid.chunk_size}, {grid.dtype}", "TileGym's benchmark"],
        ["Grid", f"{sweep}, in powers of two: {len(grid.cases())} points", "TileGym's benchmark"],
    ]
    yield Heading("The claim")
    yield f"It is from {SOURCE}. The kernels are in NVIDIA's package TileGym, so that is what is held to it."
    yield Table("", ["What", "Claimed", "Taken from"], "lll", rows)


def _conditions(run: Run) -> Iterator[Block]:
    words = {True: "same", False: "differs", None: NONE}
    rows = [
        [each.name, each.disclosed or "not disclosed", each.actual or "unknown", words[each.matches]]
        for each in verdict.conditions(run.header)
    ]
    decisive, _ = verdict.differing(run.header)
    yield Heading("Did the conditions match?")
    yield f"{'No' if decisive else 'Yes'}. A confirmation needs these to be the same: {', '.join(verdict.DECISIVE)}."
    yield Table("", ["Component", "Disclosed", "Actual", "Match"], "llll", rows)


def _measured(evidence: Evidence, threshold: float) -> Iterator[Block]:
    run = evidence[PUBLISHED]
    gains = {impl: found for impl in CONTENDERS if (found := gain_in(run, impl, MAMBA_SSM))}
    rows = [
        [NAMES[impl], *map(with_interval, (each.lowest, each.highest, each.mean)), *map(str, verdict.tally(each))]
        for impl, each in gains.items()
    ]
    yield Heading("What was measured")
    yield "Speed-up over mamba_ssm with 95% intervals, and how many points lie below, inside and above the claim."
    yield Table("", ["Kernels", "Lowest", "Highest", "Geometric mean", "Below", "Inside", "Above"], "lrrrrrr", rows)
    yield from _plot(run, "reproduction.svg", "device time", sensitivity.device_time)
    if theirs := gains.get(TILEGYM):
        cells = {(case.length, case.dstate): with_interval(ratio) for case, ratio in theirs.points.items()}
        lengths, dstates = (sorted(set(each)) for each in zip(*cells, strict=True))
        rows = [[str(length), *(cells.get((length, each), NONE) for each in dstates)] for length in lengths]
        yield "TileGym, point by point:"
        yield Table("", ["Length", *(f"dstate {each}" for each in dstates)], "r" * (1 + len(dstates)), rows)
    yield list(_remarks(evidence, threshold))


def _remarks(evidence: Evidence, threshold: float) -> Iterator[str]:
    run = evidence[PUBLISHED]
    if ours := gain_in(run, THREE_KERNEL, TILEGYM):
        opening = f"Our three kernels are {times(ours.mean)} as fast as TileGym's ({ours.range})"
        if ours.mean.value > FAITHFUL:
            yield f"{opening}. They follow the published design, but are too fast to stand in for NVIDIA's code."
        elif ours.mean.value < 1 / FAITHFUL:
            yield f"{opening}, which is too slow to stand in for them. Run `mambatile tune`, then give `--tuned`."
        else:
            yield f"{opening}, so they are a faithful reproduction."
    if REPEAT in evidence:
        second = verdict.agreement(run, evidence[REPEAT], threshold)
        yield f"A second run, in a new process, {'agrees' if second.holds else 'does not agree'}: {second}."
    for peer in (TILEGYM, MAMBA_SSM):
        if count := sum(map(speed.is_nearest, points_of(run, peer).values())):
            yield (
                f"On {counted(count, 'point')} {NAMES[peer]} ran its nearest tuning record: "
                "the winner at another length, or with another version of its compiler."
            )
    yield from map(literal, speed.caveats(run))


def _origin(evidence: Evidence, threshold: float) -> Iterator[Block]:
    yield Heading("Where the speed comes from")
    if (shares := ablation.share_table(evidence[PUBLISHED])).rows:
        yield "Each kernel's share of the time, as the mean over the lengths:"
        yield shares
    if not (run := evidence.get(ABLATION)):
        yield "To measure what each optimisation is worth, give `--ablation`."
        return
    lengths = " and ".join(map(str, sorted({case.length for case in points_of(run, THREE_KERNEL)})))
    yield (
        f"Each published optimisation was switched in our three kernels, with all else as tuned, at lengths {lengths}. "
        "Its worth is the time without it over the time with it, as a geometric mean. It helps or hurts on a point "
        f"where the whole interval is more than {100 * threshold:g}% from 1."
    )
    yield ablation.worth_table(run, threshold)
    yield (
        "Without autotuning, the tiles, warps and occupancy are the kernels' defaults. The tiles were chosen with the "
        "other optimisations on, which favours those. Fusion is our fused backend over our three kernels."
    )


def _sensitivity(evidence: Evidence) -> Iterator[Block]:
    run = evidence[PUBLISHED]
    host = [
        f"{NAMES[impl]} {1e6 * median(seconds):.0f} µs"
        for impl in (MAMBA_SSM, TILEGYM, AUTO)
        if (seconds := [sample for each in points_of(run, impl).values() for sample in each.details.eager_seconds])
    ]
    yield Heading("What the headline hides")
    yield "Geometric means, with their ranges. Model shapes are those of the `models` grid that each supports."
    yield sensitivity.overview(evidence)
    yield f"A short eager call waits for the host, not for the GPU. The host's time per call: {', '.join(host)}."
    yield from _plot(run, "reproduction-eager.svg", "eager calls", sensitivity.eager_time)
    if chunks := evidence.get(CHUNKS):
        yield "The peers by chunk size, each tuned for it. Ours chooses its own chunk."
        yield sensitivity.chunk_table(chunks)
    if not {CHUNKS, MODELS} <= evidence.keys():
        yield "To measure other chunk sizes and model shapes, give `--sensitivity`."


def _plot(run: Run, name: str, what: str, clock: sensitivity.Clock) -> list[Plot]:
    over = points_of(run, MAMBA_SSM)
    curves = {NAMES[impl]: sensitivity.ratios(points_of(run, impl), over, clock) for impl in CONTENDERS}
    return speedup_plot(name, f"Speed-up over mamba_ssm, {what}, {run.header.device.name}", curves)


def method(evidence: Evidence, threshold: float) -> Iterator[Block]:
    yield Heading("Method")
    yield [
        "Each implementation's output is held to the float64 scan at full size before it is timed.",
        "Device time is the median of CUDA-graph replays, with the L2 cache flushed and the implementations taking "
        "turns. It counts the gaps between kernels. The kernels' own times come from the profiler, over three calls "
        "with no flush, and count none. Eager calls are a loop of plain calls with one synchronisation at its end.",
        "Each peer runs the winner of its own whole search space. Ours run the built-in policy unless the run file "
        f"says otherwise, the three kernels at chunk {BENCHMARK.chunk_size}.",
        "An interval comes from a bootstrap over rounds and samples. It covers the noise of one run, and not the "
        "difference between two machines.",
        f"The claim holds if no point misses {times(ANNOUNCED.low)} and the best reaches {times(ANNOUNCED.high)}, each "
        f"by the upper end of its interval and with {100 * threshold:g}% to spare. Under other conditions it then "
        f"carries over; it does so in part while the geometric mean reaches {times(ANNOUNCED.low)}.",
    ]
    rows = [
        [part, tables.day(run), provenance(run.header).get("Commit", NONE), str(len(run.measurements))]
        for part, run in evidence.items()
    ]
    yield Table("", ["Run", "Date", "Commit", "Measurements"], "lllr", rows)
