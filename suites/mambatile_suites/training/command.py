"""`python -m mambatile_suites.training`"""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Annotated

import torch
import typer

from mambatile.runtime.backends import BackendUnavailableError
from mambatile.runtime.launch import gpu_of
from mambatile_reference.peers import MAMBA_SSM, triton_interpreter
from mambatile_suites.core.device import usable_device
from mambatile_suites.core.implementation import OURS
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.throughput import require_peers
from mambatile_suites.training.loop import UNMEASURED, WINDOW, History, Recipe, judge, train
from mambatile_suites.training.precompile import precompile
from mambatile_suites.training.sides import SIDES

TINY = Recipe(Case.parse("b2-l128-h1-p64-n16-c128-fp32"), layers=1, vocabulary=16, learning_rate=1e-2)
SMALL = Recipe(Case.parse("b4-l512-h8-p64-n128-c256-fp32"), layers=2, vocabulary=64, learning_rate=2e-3)
MAMBA2_130M = Recipe(Case.parse("b8-l2048-h24-p64-n128-c256-fp32"), layers=24, vocabulary=50288, learning_rate=6e-4)
PACKED_130M = replace(MAMBA2_130M, case=MAMBA2_130M.case.toggled("packed"))
TIMED_STEPS, CURVE_ROWS = 8, 10
Histories = dict[str, list[History]]  # by side


def main(
    steps: Annotated[int, typer.Option(min=WINDOW, help="Of each side's training.")] = 300,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the weights and the data.")] = 0,
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="A CSV file for every step's losses.")] = None,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Refuse to run on the interpreters.")] = False,
    time_only: Annotated[bool, typer.Option("--time-only", help="Only time the steps, on a GPU.")] = False,
) -> None:
    """Train a small Mamba-2 on our kernels and on mamba_ssm's, judge whether the losses track, and time a step."""
    try:
        if out and not out.parent.is_dir():
            raise CannotJudgeError(f"--out is {out}, but there is no folder {out.parent}.")
        device = usable_device(require_gpu or time_only)
        require_peers(device)
        status = _time(seed, device) if time_only else _run(steps, seed, out, device)
    except (CannotJudgeError, BackendUnavailableError, OSError, torch.OutOfMemoryError) as error:
        typer.echo(f"error: {error}", err=True)
        status = Status.CANNOT_JUDGE
    raise typer.Exit(status)


def _run(steps: int, seed: int, out: Path | None, device: torch.device) -> Status:
    triton_interpreter.choose()
    on_gpu = device.type == "cuda"
    recipe = SMALL if on_gpu else TINY
    typer.echo(f"Training on {gpu_of(device).name if on_gpu else 'the CPU, with both sides interpreted'}.\n")
    if on_gpu:
        _precompile([SMALL], device)
    ours, theirs = (train(recipe, side, steps, seed, device) for side in SIDES.values())
    status, findings = judge(ours, theirs, recipe.loss_without_scan)
    typer.echo("\n".join([*curve_table(ours, theirs), "", *findings, ""]))
    if out:
        with out.open("w", newline="") as file:
            rows = zip(range(1, steps + 1), ours.losses, theirs.losses, strict=True)
            csv.writer(file).writerows([("step", *SIDES), *rows])
    if not on_gpu:
        typer.echo("A step's time and memory were not measured: that needs a GPU.")
        return status
    _time(seed, device)
    return status


def _time(seed: int, device: torch.device) -> Status:
    _precompile([MAMBA2_130M, PACKED_130M], device)
    typer.echo(f"| A training step | {OURS} | {MAMBA_SSM.name} | Gain | Peak memory, {OURS} | {MAMBA_SSM.name} |")
    typer.echo("|---|---:|---:|---:|---:|---:|")
    for recipe in (MAMBA2_130M, PACKED_130M):
        typer.echo(step_row(recipe, in_turns(recipe, seed, device)))
    return Status.PASSED


def _precompile(recipes: list[Recipe], device: torch.device) -> None:
    for reason in dict.fromkeys(precompile(recipes, device)):
        typer.echo(f"note: some kernels were not compiled ahead: {reason}", err=True)


def in_turns(recipe: Recipe, seed: int, device: torch.device) -> Histories:
    histories: Histories = {name: [] for name in SIDES}
    for name in [*SIDES, *reversed(SIDES)]:
        histories[name].append(train(recipe, SIDES[name], UNMEASURED + TIMED_STEPS, seed, device))
    return histories


def curve_table(ours: History, theirs: History) -> Iterator[str]:
    yield f"| Mean loss of steps | {OURS} | {MAMBA_SSM.name} |\n|---|---:|---:|"
    steps = len(ours.losses)
    for row in range(CURVE_ROWS):
        start, stop = row * steps // CURVE_ROWS, (row + 1) * steps // CURVE_ROWS
        one, other = (fmean(each.losses[start:stop]) for each in (ours, theirs))
        yield f"| {start + 1} to {stop} | {one:.4f} | {other:.4f} |"


def step_row(recipe: Recipe, histories: Histories) -> str:
    both = [histories[name] for name in SIDES]
    ours, theirs = (1e3 * median(sample for each in side for sample in each.seconds) for side in both)
    peaks = [f"{max(each.peak_bytes or 0 for each in side) / 2**30:.2f} GiB" for side in both]
    work = f"{both[0][0].parameters / 1e6:.1f}M parameters, {recipe.case.batch} x {recipe.case.length} tokens"
    work += ", packed" * ("packed" in recipe.case.options)
    return f"| {work} | {ours:.1f} ms | {theirs:.1f} ms | {theirs / ours:.2f}x | {' | '.join(peaks)} |"
