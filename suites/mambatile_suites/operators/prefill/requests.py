"""The requests of a packed row, for the cases of the scan's prefill and of the convolution's."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mambatile_reference import serving
from mambatile_suites.core import storage
from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.inputs import Draws, Inputs, placed
from mambatile_suites.core.isolation import ISOLATION, undisturbed
from mambatile_suites.core.operator import Property, Trial
from mambatile_suites.core.pools import bytes_moved, index_dtype, returning

OPTIONS = {
    "indexed": "state_indices picks from more slots than there are requests",
    "stateless": "that, and every third request and checkpoint has a negative slot",
    "fresh": "has_initial_state is false for every second request, whose slot holds NaN",
    "checkpoints": "checkpoint_tokens and checkpoint_indices, in no order",
    "padded": "the last quarter of the tokens is padding, and holds NaN",
    "empty": "every third request has no token",
    "out": "the output goes to `out`",
    "int64": "the indices in int64",
    "graph": "the call is captured in a CUDA graph, and replayed with another cu_seqlens",
}
INDEXED = ("indexed", "stateless")
ARGUMENTS = {
    "state_indices": INDEXED,
    "has_initial_state": ("fresh",),
    **dict.fromkeys(("checkpoint_tokens", "checkpoint_indices"), ("checkpoints",)),
}
WRITTEN = ("states", "out")
PER_TOKEN = ("x", "dt", "B", "C", "z")
MIXES = ((1, 512), (1, 8192), (8, 8192), (32, 8192), (128, 8192), (256, 4096))  # an engine's batches: requests, tokens
call = returning(*WRITTEN)


@dataclass(frozen=True, kw_only=True)
class RequestsCase(NamedCase):
    SCALE = "requests"

    requests: int
    length: int  # of the row

    @property
    def real_length(self) -> int:
        return max(1, self.length * 3 // 4) if "padded" in self.options else self.length

    def flaw(self) -> str | None:
        too_many = self.requests > self.real_length
        return super().flaw() or (f"has more requests than its {self.real_length} tokens" if too_many else None)


def ends_of(case: RequestsCase) -> list[int]:
    """Return cu_seqlens: random cuts."""
    ends = [
        0,
        *sorted(random.Random(case.seed).sample(range(1, case.real_length), case.requests - 1)),
        case.real_length,
    ]
    return [ends[i - 1] if "empty" in case.options and i % 3 == 2 else end for i, end in enumerate(ends)]


def with_requests(inputs: Inputs, case: RequestsCase, state: Sequence[int], dtype: torch.dtype) -> Inputs:
    """Add the pool, whose slots have these sizes, and the indices. Slot 0 is not among those that are picked."""
    options, count, device, ends = case.options, case.requests, inputs["x"].device, ends_of(case)
    chance, wanted = random.Random(f"{case.seed} slots"), (count // 2 + 2) * ("checkpoints" in options)
    is_indexed = not options.isdisjoint(INDEXED)
    size = count + wanted + 2 * is_indexed
    slots = chance.sample(range(1, size), size - 1)[: count + wanted] if is_indexed else list(range(size))
    values = Draws(case.seed, device, size * math.prod(state)).normal("states", size, *state)
    if "fresh" in options:
        values[slots[1:count:2]] = math.nan
    if "stateless" in options:
        slots = [-1 - place % 2 if place % 3 == 2 else slot for place, slot in enumerate(slots)]

    lists = {"cu_seqlens": ends} | ({"state_indices": slots[:count]} if is_indexed else {})
    if wanted:  # a request's last token, the end of one of our chunks, and any others
        tokens = [ends[1] - 1, min(63, ends[-1] - 1), *chance.choices(range(ends[-1]), k=wanted - 2)]
        lists |= {"checkpoint_tokens": chance.sample(tokens, wanted), "checkpoint_indices": slots[count:]}
    found = {name: placed(name, torch.tensor(each), case, device, index_dtype(case)) for name, each in lists.items()}
    found["states"] = placed("states", values, case, device, dtype)
    if "fresh" in options:
        found["has_initial_state"] = placed("", torch.arange(count) % 2 == 0, case, device, torch.bool)
    if "out" in options:
        found["out"] = placed("out", torch.full_like(inputs["x"], math.nan), case, device, inputs["x"].dtype)
    for name in (name for name in PER_TOKEN if name in inputs and "padded" in options):
        inputs[name][ends[-1] :] = math.nan
    return inputs | found


def floor_bytes(case: RequestsCase, inputs: Inputs) -> int:
    return bytes_moved(inputs, "states", 2 * case.requests)


def padding_of(inputs: Inputs) -> Tensor:
    is_past: Tensor = torch.arange(len(inputs["x"]), device=inputs["x"].device) >= inputs["cu_seqlens"][-1]
    return is_past


def _isolation(trial: Trial[Any]) -> Judgement | None:
    inputs, prefixes = trial.inputs, list(serving.prefixes(**trial.inputs))
    chosen = random.Random(trial.case.seed).choice([each for each in prefixes if each.is_whole])
    if chosen.tokens == slice(0, len(inputs["x"])):
        return None
    own = [each.slot for each in prefixes if each.number == chosen.number and each.slot >= 0]
    others: list[Any] = [("states", [slot for slot in range(len(inputs["states"])) if slot not in own])]
    if "initial_states" in inputs:
        others.append(("initial_states", [each for each in range(trial.case.requests) if each != chosen.number]))
    axes = dict.fromkeys(PER_TOKEN, 0)
    return undisturbed(trial, chosen.tokens, axes, lambda result: [result[0][chosen.tokens], result[1][own]], others)


def _batch_invariance(trial: Trial[Any]) -> Judgement | None:
    """The requests come in reverse, so each has other neighbours and another place in the row."""
    if trial.case.requests == 1 or "state_indices" not in trial.inputs or not trial.is_deterministic:
        return None
    inputs, ends = trial.copy(), trial.inputs["cu_seqlens"].tolist()
    order = inputs["x"].new_tensor([t for span in [*pairwise(ends)][::-1] for t in range(*span)], dtype=torch.int64)
    for name in (name for name in PER_TOKEN if name in inputs):
        inputs[name][: ends[-1]] = trial.inputs[name][order]
    for name in (name for name in ("state_indices", "has_initial_state", "initial_states") if name in inputs):
        inputs[name].copy_(trial.inputs[name].flip(0))
    inputs["cu_seqlens"].copy_(ends[-1] - trial.inputs["cu_seqlens"].flip(0))
    if "checkpoint_tokens" in inputs:
        inputs["checkpoint_tokens"].copy_(order.argsort()[trial.inputs["checkpoint_tokens"]])
    y, states, _ = trial.call(inputs)
    is_same = storage.same_bits([y[: ends[-1]], states], [trial.result[0][order], trial.result[1]])
    return Judgement(None if is_same else "With the requests in reverse order, their results have other bits.")


TRAITS: dict[str, Property[Any]] = {ISOLATION: _isolation, "batch invariance": _batch_invariance}
