"""What each published optimisation is worth: our three kernels with one of them switched, and then fused."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from mambatile_suites.gate.model import Run
from mambatile_suites.report.tables import NONE, Table
from mambatile_suites.reproduce.evidence import FUSED, NAMES, THREE_KERNEL, TILEGYM
from mambatile_suites.reproduce.ratios import Gain, Points, gain, points_of, with_interval

Configuration = dict[str, dict[str, Any]]
STATE, OUT = "fwd_pass_state", "compute_out"
HINTS, LAYOUT, TUNING, ALL = "latency hints", "the [batch, head, token] layout", "autotuning", "all four"
SWAPS = {kernel: f"swapped operands in {kernel}" for kernel in (STATE, OUT)}
OPTIMISATIONS = (HINTS, *SWAPS.values(), LAYOUT, TUNING, ALL)
LATENCY = 3  # for a configuration that has no hint


def variants(tuned: Configuration, plain: Configuration) -> dict[str, Configuration]:
    """`tuned` without each optimisation that it has, and with each that it lacks. `plain` has untuned tiles."""

    def changed(start: Configuration, **kernels: dict[str, Any]) -> Configuration:
        return {kernel: parameters | kernels.get(kernel, {}) for kernel, parameters in start.items()}

    def switched(name: str, present: bool, **kernels: dict[str, Any]) -> tuple[str, Configuration]:
        return f"{'without' if present else 'with'} {name}", changed(tuned, **kernels)

    state, out, head_major = tuned[STATE], tuned[OUT], tuned["layout"]["head_major"]
    hinted = bool(state["latency"] or out["latency"])
    hint = {"latency": 0 if hinted else LATENCY}
    # The tiles turn with the operands. Else the matmul would lose the 64 rows that the tensor cores need.
    turned = {"swap": not state["swap"], "headdim_tile": state["dstate_tile"], "dstate_tile": state["headdim_tile"]}
    kept = {kernel: {key: tuned[kernel][key] for key in ("swap", "latency")} for kernel in (STATE, OUT)}
    return dict(
        [
            switched(HINTS, hinted, fwd_pass_state=hint, compute_out=hint),
            switched(SWAPS[STATE], state["swap"], fwd_pass_state=turned),
            switched(SWAPS[OUT], out["swap"], compute_out={"swap": not out["swap"]}),
            switched(LAYOUT, head_major, layout={"head_major": not head_major}),
            (f"without {TUNING}", changed(plain, layout=tuned["layout"], **kept)),
            (f"without {ALL}", changed(plain, layout=tuned["layout"] | {"head_major": False})),
        ]
    )


def worth(run: Run, optimisation: str) -> Gain | None:
    """The time without it over the time with it."""
    tuned = points_of(run, THREE_KERNEL)
    added, removed = (points_of(run, f"{THREE_KERNEL} ({word} {optimisation})") for word in ("with", "without"))
    having: Points = {case: tuned[case] for case in removed if case in tuned} | added
    return gain(having, {case: tuned[case] for case in added if case in tuned} | removed)


def reading(found: Gain | None, threshold: float) -> str:
    if found is None:
        return "not measured"
    helps = sum(ratio.low > 1 + threshold for ratio in found.points.values())
    hurts = sum(ratio.high < 1 / (1 + threshold) for ratio in found.points.values())
    effects = [f"{verb} on {count}" for verb, count in (("helps", helps), ("hurts", hurts)) if count]
    return f"{' and '.join(effects)} of {len(found.points)}" if effects else "does nothing"


def worth_table(run: Run, threshold: float) -> Table:
    gains = {name: worth(run, name) for name in OPTIMISATIONS}
    gains["then fusion"] = gain(points_of(run, FUSED), points_of(run, THREE_KERNEL))
    rows = [
        [name, *((with_interval(found.mean), found.range) if found else (NONE, NONE)), reading(found, threshold)]
        for name, found in gains.items()
    ]
    return Table("", ["Optimisation", "Worth (95% interval)", "Range", "By point"], "lrrl", rows)


def share_table(run: Run) -> Table:
    """For each dstate, the mean over the lengths."""
    dstates = sorted({case.dstate for case in points_of(run, THREE_KERNEL)})
    rows = []
    for impl in (TILEGYM, THREE_KERNEL):
        shares = defaultdict[str, defaultdict[int, list[float]]](lambda: defaultdict(list))
        for case, each in points_of(run, impl).items():
            total = sum(each.details.kernel_seconds.values())
            for kernel, seconds in each.details.kernel_seconds.items() if total else []:
                shares[kernel][case.dstate].append(seconds / total)
        for kernel, by_dstate in shares.items():
            cells = (f"{fmean(by_dstate[dstate]):.0%}" if dstate in by_dstate else NONE for dstate in dstates)
            rows.append([NAMES[impl], kernel, *cells])
    return Table("", ["Kernels", "Kernel", *(f"dstate {each}" for each in dstates)], "ll" + "r" * len(dstates), rows)
