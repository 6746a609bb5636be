"""Training a model from a seed."""

import gc
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from mambatile_suites import throughput
from mambatile_suites.core.status import Status
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.training import task
from mambatile_suites.training.sides import Side

RAMP = 20  # steps in which the learning rate rises
UNMEASURED = 2  # first steps, which compile, tune and allocate
SEQUENCE = 700  # tokens, in a packed row
CONVOLUTION_WIDTH = 4  # Transformers' default


@dataclass(frozen=True)
class Recipe:
    case: Case  # of each layer's scan. The weights are float32, and a GPU computes under bfloat16 autocast.
    layers: int
    vocabulary: int
    learning_rate: float

    @property
    def loss_without_scan(self) -> float:
        """No model does better with its convolutions alone."""
        return task.least_loss(self.vocabulary, self.layers * (CONVOLUTION_WIDTH - 1) + 1)


@dataclass
class History:
    parameters: int
    losses: list[float] = field(default_factory=list)
    first_gradients: dict[str, Tensor] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)  # of each measured step
    peak_bytes: int | None = None  # None on a CPU


def train(recipe: Recipe, side: Side, steps: int, seed: int, device: torch.device) -> History:
    gc.collect()  # or an earlier model might count towards this one's memory
    case, on_gpu = recipe.case, device.type == "cuda"
    model = throughput.build(case, recipe.layers, recipe.vocabulary, device, seed).train()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, (0.9, 0.95), fused=on_gpu)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / RAMP) * (1 - step / steps))
    history, batches = History(model.num_parameters()), task.batches(case.batch, case.length, recipe.vocabulary, seed)
    seq_idx = (torch.arange(case.length, device=device) // SEQUENCE).int().repeat(case.batch, 1)
    packing = {"seq_idx": seq_idx} if "packed" in case.options else {}
    with side(model, case):
        for step in range(steps):
            tokens = next(batches).to(device)
            if on_gpu and step == UNMEASURED:
                torch.cuda.reset_peak_memory_stats(device)
            start = time.perf_counter()
            history.losses.append(_step(model, optimizer, tokens, packing))
            if step >= UNMEASURED:
                history.seconds.append(time.perf_counter() - start)
            if not step:
                history.first_gradients = {name: each.grad.cpu() for name, each in model.named_parameters()}
            schedule.step()
    history.peak_bytes = torch.cuda.max_memory_allocated(device) if on_gpu else None
    return history


def _step(model: Any, optimizer: torch.optim.Optimizer, tokens: Tensor, packing: dict[str, Tensor]) -> float:
    optimizer.zero_grad()
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        loss = model(tokens, labels=tokens, use_cache=False, **packing).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return float(loss.detach())  # which waits for all that was queued


WINDOW = 10  # steps
LOSS_GAP = 0.01  # of mamba_ssm's loss, in any window
GRADIENT_GAP = 0.1  # relative L2, for any parameter


def judge(ours: History, theirs: History, loss_without_scan: float) -> tuple[Status, list[str]]:
    """Adam hides a gradient that is off by a factor, so the first step's gradients are compared too."""
    if not all(map(math.isfinite, theirs.losses)):
        return Status.CANNOT_JUDGE, ["Could not judge: mamba_ssm's loss is not finite."]
    loss_gap, step = max((_worst_if_nan(gap), step) for step, gap in enumerate(_gaps(ours.losses, theirs.losses)))
    gradient_gap, name = max(
        (_worst_if_nan(float((ours.first_gradients[name] - other).norm() / other.norm().clamp(min=1e-30))), name)
        for name, other in theirs.first_gradients.items()
    )
    last = [fmean(each.losses[-WINDOW:]) for each in (ours, theirs)]
    lines = [
        f"The losses differ by at most {loss_gap:.3%}, from step {step + 1} on (limit {LOSS_GAP:.0%}).",
        f"The first gradients differ by at most {gradient_gap:.3%}, in {name} (limit {GRADIENT_GAP:.0%}).",
        f"The losses end at {last[0]:.4f} and {last[1]:.4f}. Without a scan, none gets below {loss_without_scan:.4f}.",
    ]
    if loss_gap > LOSS_GAP or gradient_gap > GRADIENT_GAP:
        return Status.FAILED, [*lines, "Failed: the trainings do not track each other."]
    if max(last) >= loss_without_scan:
        return Status.CANNOT_JUDGE, [
            *lines,
            "Could not judge: the model has not learnt to use its scan. Raise --steps.",
        ]
    return Status.PASSED, [*lines, "Passed: the trainings track each other."]


def _gaps(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """The mean relative gap of each run of WINDOW steps."""
    gaps = [abs(one - other) / other for one, other in zip(ours, theirs, strict=True)]
    return [fmean(gaps[start : start + WINDOW]) for start in range(max(1, len(gaps) - WINDOW + 1))]


def _worst_if_nan(gap: float) -> float:
    return math.inf if math.isnan(gap) else gap
