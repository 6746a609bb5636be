"""The trait that no value in one sequence, or in the padding, changes a bit of another sequence."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core import storage
from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.operator import Trial

ISOLATION = "isolation"
# Finite values can move a shared running sum or a shared scale. The others get past a weight of zero.
VALUES = {"large values": (1e4, 6e4, 1e30), "NaN and infinity": (math.nan, math.inf, -math.inf)}
Own = Callable[[Any], Iterable[Tensor | None]]  # from a call's result to the parts that belong to one sequence


def a_sequence(trial: Trial[Any]) -> tuple[int, slice] | None:
    """Return a row that seq_idx packs, and the tokens of one of its sequences: between two others if there is one."""
    if (seq_idx := trial.inputs.get("seq_idx")) is None:
        return None
    row = trial.case.seed % len(seq_idx)
    labels = seq_idx[row].tolist()
    ends = itertools.accumulate((len([*run]) for _, run in itertools.groupby(labels)), initial=0)
    spans = list(itertools.pairwise(ends))
    real = [[span for span in each if labels[span[0]] >= 0] for each in (spans[1:-1], spans)]
    return (row, slice(*random.Random(trial.case.seed).choice(real[0] or real[1]))) if spans[1:] and real[1] else None


def undisturbed(
    trial: Trial[Any], tokens: slice, axes: Mapping[str, int], own: Own, others: Sequence[Any] = ()
) -> Judgement | None:
    """Change the inputs that have these axes of tokens everywhere but at `tokens`, and compare bits.

    `others` holds more to change: a name and an index.
    """
    if not trial.is_deterministic:
        return None
    for what, values in VALUES.items():
        inputs = trial.copy()
        for shift, (name, axis) in enumerate(axes.items()):
            if name in inputs and (inputs[name].stride(axis) or inputs[name].shape[axis] == 1):
                _spoil(storage.distinct(inputs[name]).movedim(axis, -1), tokens, values, shift)
        for name, index in others:
            inputs[name][index] = values[0]
        if not storage.same_bits([*own(trial.call(inputs))], [*own(trial.result)]):
            span = f"tokens {tokens.start} to {tokens.stop - 1}"
            return Judgement(f"With {what} outside the sequence at {span}, its results have other bits.")
    return Judgement(None)


def _spoil(tensor: Tensor, kept: slice, values: Sequence[float], shift: int) -> None:
    """One token in four keeps its value, a different one in each tensor."""
    token, largest = torch.arange(tensor.shape[-1], device=tensor.device), torch.finfo(tensor.dtype).max
    for turn, value in enumerate(values):
        is_chosen = ((token + shift) % 4 == turn) & ((token < kept.start) | (token >= kept.stop))
        tensor.masked_fill_(is_chosen, min(value, largest) if math.isfinite(value) else value)


def by_seq_idx(axes: Mapping[str, int], results: Callable[[Any], Iterable[Any]], axis: int) -> Callable[..., Any]:
    """Return the trait for an operator with seq_idx. `results` picks those that have tokens, along `axis`."""

    def isolation(trial: Trial[Any]) -> Judgement | None:
        if not (found := a_sequence(trial)):
            return None
        row, tokens = found

        def own(result: Any) -> list[Tensor]:
            return [each.movedim(axis, 1)[row, tokens] for each in results(result) if each is not None]

        # The row's initial state belongs to its first sequence.
        initial = trial.inputs.get("initial_states")
        is_strangers = tokens.start > 0 and initial is not None and 0 not in initial.stride()
        return undisturbed(trial, tokens, axes, own, [("initial_states", row)] * is_strangers)

    return isolation


def first_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result
