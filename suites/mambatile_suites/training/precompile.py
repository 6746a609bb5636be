"""Filling the compilers' disk caches from many processes. mamba_ssm's autotuners would compile one kernel at a time."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from mambatile.runtime.tuning.space import Configuration
from mambatile.runtime.workers import Pool, Worker, WorkerError, usable_cores
from mambatile_reference.peers import mamba
from mambatile_suites.training.loop import Recipe, train
from mambatile_suites.training.sides import Side, on_mamba_ssm, on_ours, tuned

Job = tuple[Recipe, Side, Configuration | None]  # with one of the candidates of mamba_ssm's autotuners
SECONDS = 300
BYTES_A_WORKER = 4 << 30
TOO_LARGE = "OutOfResources"  # Triton's word for a candidate that does not fit the card. Its autotuner skips those too.


def precompile(recipes: Sequence[Recipe], device: torch.device) -> list[str]:
    """Returns why jobs failed. The training then compiles what is missing, or meets the same fault."""
    layers = [replace(recipe, layers=1, vocabulary=64) for recipe in recipes]
    jobs: list[Job] = [(layer, side, None) for layer in layers for side in (on_ours, on_mamba_ssm)]
    if untuned := [layer for layer in layers if not tuned(layer.case, device).configuration]:
        jobs = [job for job in jobs if job[0] not in untuned or job[1] is on_ours]
        jobs += [(untuned[0], on_mamba_ssm, each) for each in mamba.ranked_configurations()]  # sizes share its kernels
    room = torch.cuda.mem_get_info(device)[0] // BYTES_A_WORKER if device.type == "cuda" else 1

    def send(worker: Worker, job: Job) -> None:
        worker.call(_one_step, *job, device, timeout=SECONDS)

    with Pool(max(1, min(len(jobs), usable_cores(), room))) as pool:
        reasons = [outcome.reason for _, outcome in pool.map(send, jobs) if isinstance(outcome, WorkerError)]
    return [reason for reason in reasons if not reason.startswith(TOO_LARGE)]


def _one_step(recipe: Recipe, side: Side, configuration: Configuration | None, device: torch.device) -> None:
    with mamba.configured(configuration) if configuration else nullcontext():
        train(recipe, side, 1, 0, device)
