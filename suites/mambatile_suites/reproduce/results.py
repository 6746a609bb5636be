"""The page on our own kernels: speed, host time, memory and error beside the peers', point by point."""

from collections.abc import Callable, Iterator
from statistics import median

from mambatile_suites.gate.drift import copy_bandwidth
from mambatile_suites.gate.findings import fault
from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.wording import counted, percent
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.report.speed import is_nearest, speedup
from mambatile_suites.report.tables import NEAREST, NONE, Table
from mambatile_suites.reproduce.document import Block, Heading
from mambatile_suites.reproduce.evidence import (
    AUTO,
    CHUNKS,
    MAMBA_SSM,
    MODELS,
    NAMES,
    OPTIONS,
    PEERS,
    PUBLISHED,
    TILEGYM,
    Evidence,
)
from mambatile_suites.reproduce.ratios import gain, gain_in, points_of, times
from mambatile_suites.reproduce.sensitivity import at_best_chunk, device_time, ratios

PLAIN = {"D", "init"}
TITLES = {PUBLISHED: "The published grid", MODELS: "Model shapes"}


def blocks(evidence: Evidence) -> Iterator[Block]:
    runs = {title: evidence[part] for part, title in TITLES.items() if part in evidence}
    ours = {each.details.how for run in runs.values() for each in run.measurements if each.impl == AUTO}
    kernels = ", ".join(sorted(ours))
    yield (
        f"These are the figures of `mambatile.mamba_chunk_scan_combined` in bfloat16, on kernels in {kernels}, "
        "beside each peer in the same run, tuned for the case's chunk size. Times are median device times in µs. The "
        "floor moves each input and output once, at the speed of the run's own copy. Extra memory is a call's peak, "
        "less its results."
    )
    yield Table("", ["Figure", "Measured", "Where"], "lrl", [*_summary(runs), *_at_best_chunks(evidence.get(CHUNKS))])
    for title, run in runs.items():
        yield Heading(title)
        yield _point_table(run)
    if run_of_options := evidence.get(OPTIONS):
        yield Heading("Options")
        yield (
            "The cost of an option is over the plain case of its shape. It is net of the bytes that the option adds "
            "or saves, such as z's, at the speed of the copy."
        )
        yield _option_table(run_of_options)


def extra_bytes(each: Measurement) -> float | None:
    case, peak = Case.parse(each.case), each.details.peak_bytes
    width = case.batch * case.heads * case.headdim
    results = width * (case.length * (4 if case.dtype == "fp32" else 2) + 4 * case.dstate)
    return None if peak is None else max(peak - results, 0)


def _summary(runs: dict[str, Run]) -> Iterator[list[str]]:
    for title, run in runs.items():
        for peer in (TILEGYM, MAMBA_SSM):
            if found := gain_in(run, AUTO, peer):
                where = f"geometric mean of {counted(len(found.points), 'case')}, {found.range}"
                yield [f"{title}: speed-up over {NAMES[peer]}", times(found.mean), where]

    def against(peers: tuple[str, ...], quantity: Callable[[Measurement], float | None]) -> list[tuple[float, str]]:
        """The peers' over ours."""
        return [
            (ratio, case.name)
            for run in runs.values()
            for peer in peers
            for case, ratio in ratios(points_of(run, AUTO), points_of(run, peer), quantity).items()
        ]

    if speeds := against(PEERS, device_time):
        yield ["Least speed-up over the faster peer", times(min(speeds)[0]), min(speeds)[1]]
    for name, quantity in (("extra memory", extra_bytes), ("error against the scan", lambda each: each.details.error)):
        if shares := against((MAMBA_SSM,), quantity):
            yield [f"Most {name}, over mamba_ssm's", times(1 / min(shares)[0]), min(shares)[1]]
    for impl in (AUTO, TILEGYM, MAMBA_SSM):
        points = points_of(runs[TITLES[PUBLISHED]], impl)
        shortest = min((case.length for case in points), default=0)
        eager = [each for case, each in points.items() if case.length == shortest and each.details.eager_seconds]
        if eager:
            seconds, name = max((median(each.details.eager_seconds), each.case) for each in eager)
            yield [f"Most eager time at length {shortest}: {NAMES[impl]}", f"{seconds * 1e6:.0f} µs", name]


def _at_best_chunks(run: Run | None) -> Iterator[list[str]]:
    """Ours takes chunk_size as a hint, so it is only fair to let the peers choose too."""
    for peer in (TILEGYM, MAMBA_SSM):
        if found := gain(points_of(run, AUTO), at_best_chunk(points_of(run, peer))):
            where = f"geometric mean of {counted(len(found.points), 'published case')}, {found.range}"
            yield [f"Speed-up over {NAMES[peer]} at its best chunk size", times(found.mean), where]


def _point_table(run: Run) -> Table:
    peers, rows = [points_of(run, peer) for peer in PEERS], []
    for case, ours in points_of(run, AUTO).items():
        theirs, bandwidth = [points.get(case) for points in peers], copy_bandwidth(run, ours.case)
        floor = f"{1e6 * ours.details.floor_bytes / bandwidth:.0f}" if bandwidth else NONE
        speedups = [times(speedup(ours, each)) for each in theirs]
        memory = [extra_bytes(each) if each else None for each in (ours, theirs[0])]
        mebibytes = [NONE if size is None else f"{size / 2**20:.1f}" for size in memory]
        rows.append([ours.case, floor, *map(_microseconds, (ours, *theirs)), *speedups, *mebibytes])
    names = [NAMES[peer] for peer in PEERS]
    columns = ["Case", "Floor", "Ours", *names, *(f"Over {name}" for name in names), "Extra MiB", "mamba_ssm's"]
    return Table("", columns, "n" + "r" * 8, rows, f"\\{NEAREST}" if any(map(is_nearest, run.measurements)) else "")


def _option_table(run: Run) -> Table:
    ours, theirs, rows = points_of(run, AUTO), points_of(run, MAMBA_SSM), []
    plain = {case.heads: each for case, each in ours.items() if case.options == PLAIN}
    for case, each in sorted(ours.items(), key=lambda pair: (pair[0].heads, len(pair[0].options))):
        base, bandwidth, cost = plain.get(case.heads), copy_bandwidth(run, each.case), NONE
        if base and base is not each and bandwidth and speedup(each, base):
            allowed = device_time(base) + (each.details.floor_bytes - base.details.floor_bytes) / bandwidth
            cost = percent(device_time(each) / allowed)
        rows.append([each.case, _microseconds(each), cost, times(speedup(each, theirs.get(case)))])
    return Table("", ["Case", "Ours", "Cost", "Over mamba_ssm"], "nrrr", rows)


def _microseconds(each: Measurement | None) -> str:
    if each is None:
        return NONE
    return "wrong" if fault(each) else f"{'*' * is_nearest(each)}{device_time(each) * 1e6:.1f}"
