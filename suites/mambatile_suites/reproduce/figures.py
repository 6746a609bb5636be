"""The speed figures of the README and the manual, from the stored runs.

`python -m mambatile_suites.reproduce.figures`, in a checkout, rewrites what stands between `<!-- figures: NAME -->` and
`<!-- end -->` in each page.
"""

import re
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from mambatile_reference.peers import CAUSAL_CONV1D, SGLANG, VLLM
from mambatile_suites.core.claim import ANNOUNCED
from mambatile_suites.gate.baselines import SHIPPED
from mambatile_suites.gate.drift import copy_bandwidth
from mambatile_suites.gate.model import Measurement, Run
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.report.markdown import grid
from mambatile_suites.report.speed import by_impl, is_nearest, speedup, speedups
from mambatile_suites.report.tables import NEAREST, NONE, Table
from mambatile_suites.reproduce.evidence import (
    AUTO,
    CHUNKS,
    MAMBA_SSM,
    MODELS,
    NAMES,
    PEERS,
    PUBLISHED,
    TILEGYM,
    read_evidence,
    stored_folder,
)
from mambatile_suites.reproduce.ratios import gain, gain_in, points_of, times
from mambatile_suites.reproduce.sensitivity import at_best_chunk, device_time
from mambatile_suites.reproduce.verdict import differing, tally

OPERATORS = SHIPPED / "nvidia-h100-80gb-hbm3/torch2.11"  # the baselines of the grids that no reproduction has
# The README's rows for those: a grid, and which of its cases count.
ROWS: dict[str, tuple[str, Callable[[str], bool]]] = {
    "The scan, on the main job's cases": ("quick", lambda case: True),
    "The scan in float16": ("dtypes", lambda case: "fp16" in case),
    "The scan in float32": ("dtypes", lambda case: "fp32" in case),
    "The scan, forward and backward": ("grad", lambda case: True),
    "A whole layer": ("layer", lambda case: True),
    "A whole layer, forward and backward": ("layergrad", lambda case: True),
    "The decode step": ("step", lambda case: True),
    "The gated norm": ("norm", lambda case: "z" in case.split("-")),
    "The norm without a gate": ("norm", lambda case: "z" not in case.split("-")),
    "The norm, forward and backward": ("normgrad", lambda case: True),
    "The convolution": ("conv", lambda case: True),
    "The convolution, forward and backward": ("convgrad", lambda case: True),
    "The convolution's decode step": ("convstep", lambda case: True),
}
RIVALS = {peer: NAMES[peer] for peer in PEERS} | {CAUSAL_CONV1D.name: CAUSAL_CONV1D.distribution}
ENGINES = {VLLM.name: "vLLM", SGLANG.name: "SGLang"}
SERVING = {
    "Prefill": "serving",
    "Decode, 1 token and 4": "decode",
    "The convolution's prefill": "convprefill",
    "The convolution's decode": "convdecode",
}
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def claim() -> str:
    run = read_evidence(stored_folder(SHIPPED), [PUBLISHED])[PUBLISHED]
    found = gain_in(run, TILEGYM, MAMBA_SSM)
    assert found
    below, inside, above = tally(found)
    return _paragraph(
        f"On an {run.header.device.name}, NVIDIA's kernels (TileGym) are **{found.range}** as fast as mamba_ssm's, and "
        f"**{times(found.mean)}** on the geometric mean. Of the {len(found.points)} published points, {below} lie "
        f"below the claimed {ANNOUNCED.range}, {inside} inside it and {above} above. That neither confirms nor refutes "
        f"the claim, because these differ from what was disclosed: {', '.join(differing(run.header)[0])}."
    )


def headlines() -> str:
    evidence = read_evidence(stored_folder(SHIPPED))
    chunks = evidence[CHUNKS]
    scan = {
        "The scan, on the published grid": [gain_in(evidence[PUBLISHED], AUTO, peer) for peer in PEERS],
        "The scan, on model shapes": [gain_in(evidence[MODELS], AUTO, peer) for peer in PEERS],
        "The scan, each peer at its best chunk size": [
            gain(points_of(chunks, AUTO), at_best_chunk(points_of(chunks, peer))) for peer in PEERS
        ],
    }
    rows = [
        [
            title,
            *(f"{times(each.mean)} ({len(each.points)})" if each else NONE for each in gains),
            NONE,
            _triton(chunks),
        ]
        for title, gains in scan.items()
    ]
    for title, (name, counts) in ROWS.items():
        run = read_run(OPERATORS / f"{name}.json")
        ratios = {each.rival: [each.by_case[case] for case in filter(counts, each.by_case)] for each in speedups(run)}
        cells = {peer: f"{times(geometric_mean(each))} ({len(each)})" for peer, each in ratios.items()}
        rows.append([title, *(cells.get(peer, NONE) for peer in RIVALS), _triton(run)])
    return grid(Table("", ["Speed-up over", *RIVALS.values(), "Triton's version"], "lrrrr", rows))


def engines() -> str:
    """Return our speed-up over whichever engine is the faster in each case."""
    rows = []
    for title, name in SERVING.items():
        rivals = [each.by_case for each in speedups(read_run(OPERATORS / f"{name}.json"))]
        ratios = [min(each[case] for each in rivals) for case in rivals[0]]
        rows.append([title, str(len(ratios)), *map(times, (geometric_mean(ratios), min(ratios), max(ratios)))])
    columns = [f"Over the faster of {' and '.join(ENGINES.values())}", "Cases", "Geometric mean", "Lowest", "Highest"]
    return grid(Table("", columns, "lrrrr", rows))


def points(name: str) -> str:
    """Return a stored grid's table: our time, our speed-up over each peer, and our share of a copy's bandwidth."""
    run = read_run(OPERATORS / f"{name}.json")
    measured, rivals = by_impl(run), speedups(run)

    def over(ours: Measurement, theirs: Measurement | None) -> str:
        return "*" * bool(theirs and is_nearest(theirs)) + times(speedup(ours, theirs))

    rows = []
    for case, ours in measured[AUTO].items():
        share = ours.details.floor_bytes / device_time(ours) / (copy_bandwidth(run, case) or float("nan"))
        peers = [over(ours, measured[each.rival].get(case)) for each in rivals]
        rows.append([case, f"{device_time(ours) * 1e6:.1f}", *peers, f"{share:.0%}"])
    rows.append(["Geometric mean", "", *(times(each.mean) for each in rivals), ""])
    names = RIVALS | ENGINES
    columns = ["Case", "µs", *(f"Over {names.get(each.rival, each.rival)}" for each in rivals), "Of a copy"]
    footnote = f"\n\n\\{NEAREST}" * any(each.nearest for each in rivals)
    return grid(Table("", columns, "n" + "r" * (len(columns) - 1), rows)) + footnote


def memory(name: str) -> str:
    """Return what each side of a stored grid keeps for its backward pass, and its peak, in MiB."""
    measured = by_impl(read_run(OPERATORS / f"{name}.json"))
    sides = [[each.details for each in (ours, measured[MAMBA_SSM][case])] for case, ours in measured[AUTO].items()]
    rows = [
        [case, *(f"{(getattr(each, what) or 0) / 2**20:.0f}" for what in ("kept_bytes", "peak_bytes") for each in both)]
        for case, both in zip(measured[AUTO], sides, strict=True)
    ]
    return grid(Table("", ["Case", "MiB kept", "By mamba_ssm", "Peak MiB", "mamba_ssm's"], "nrrrr", rows))


def filled(page: str) -> str:
    def block(found: re.Match[str]) -> str:
        start, name, end = found.groups()
        named: dict[str, Callable[[], str]] = {
            "claim": claim,
            "headlines": headlines,
            "engines": engines,
            "memory": partial(memory, "layergrad"),
        }
        text = named[name]() if name in named else points(name)
        return f"{start}\n{text}\n\n{end}"

    return BLOCK.sub(block, page)


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def _triton(run: Run) -> str:
    return run.header.stack.packages["triton"]


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 130, break_on_hyphens=False)


if __name__ == "__main__":
    for path in pages(SHIPPED.parent):
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
