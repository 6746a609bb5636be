"""What holds for the scan besides equality.

Each property calls the implementation on related inputs, puts the part that must not have changed into the first
result, and holds that to the same bounds. So an implementation is free to round differently.
"""

import itertools
import random
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import CallError, Property, Trial
from mambatile_suites.core.storage import distinct
from mambatile_suites.operators.scan.case import KINDS, Case
from mambatile_suites.operators.scan.expectation import OUT, STATE, forms_of, wrong_form
from mambatile_suites.operators.scan.inputs import cuts_of

PER_TOKEN = ("x", "dt", "B", "C", "z", "seq_idx")
PER_ROW = (*PER_TOKEN, "initial_states")
LOUD = 2.0**16  # times x and B: a leak of 1e-12 from there is past the bounds


def continued(trial: Trial[Case]) -> Judgement | None:
    case, inputs = trial.case, trial.inputs
    chance = random.Random(case.seed)
    near = chance.choice([case.chunk_size, 64, 128]) + chance.choice([-1, 0, 1])
    wanted = chance.choice([1, near, near, case.length - 1, chance.randint(1, case.length)])
    options = case.options - {"nofinal", "varlen"}

    def is_possible(cut: int) -> bool:
        pieces = [(cut, options), (case.length - cut, options | {"init"})]
        return all(trial.supports(case.but(length=length, options=words)) for length, words in pieces)

    cuts = sorted(range(1, case.length), key=lambda cut: abs(cut - wanted))[: 2 * case.chunk_size]
    if not (cut := next(filter(is_possible, cuts), None)):
        return None
    first, state = _call(trial, _piece(inputs, slice(None), slice(cut)))
    rest = _piece(inputs, slice(None), slice(cut, None)) | {"initial_states": state}
    if "seq_idx" in rest:  # the state belongs to sequence 0
        labels = (inputs["seq_idx"][:, cut - 1 :].diff() != 0).cumsum(1, dtype=rest["seq_idx"].dtype)
        rest["seq_idx"] = labels.masked_fill(rest["seq_idx"] < 0, -1)
    second, state = _call(trial, rest)
    result = trial.expectation.spliced(trial.result, OUT, ..., torch.cat([first, second], dim=1))
    if STATE in trial.expectation.forms:
        result = trial.expectation.spliced(result, STATE, ..., state)
    return judged(trial, result, f"Cut before token {cut} and continued from its final state")


def alone(trial: Trial[Case]) -> Judgement | None:
    if "packed" not in trial.case.options:
        return None
    row, tokens = a_sequence(trial.case)
    options = trial.case.options - {"packed", "nofinal"}
    piece = _piece(trial.inputs, slice(row, row + 1), tokens)
    if piece.pop("seq_idx")[0, 0] != 0:
        piece.pop("initial_states", None)
    if not trial.supports(trial.case.but(batch=1, length=tokens.stop - tokens.start, options=options)):
        return None
    result = trial.expectation.spliced(trial.result, OUT, (row, tokens), _call(trial, piece)[0][0])
    return judged(trial, result, f"With tokens {tokens.start} to {tokens.stop - 1} of row {row} run alone")


def causal(trial: Trial[Case]) -> Judgement | None:
    if trial.case.length == 1:
        return None
    first = random.Random(trial.case.seed).randrange(1, trial.case.length)
    return _undisturbed(trial, (slice(None), slice(first)), f"With other values from token {first} on")


def rows_apart(trial: Trial[Case]) -> Judgement | None:
    if trial.case.batch == 1:
        return None
    row = trial.case.seed % trial.case.batch
    return _undisturbed(trial, (row, slice(None)), f"With other values in every batch row but {row}")


def sequences_apart(trial: Trial[Case]) -> Judgement | None:
    if "packed" not in trial.case.options:
        return None
    row, tokens = a_sequence(trial.case)
    where = f"With other values outside the sequence at tokens {tokens.start} to {tokens.stop - 1} of row {row}"
    return _undisturbed(trial, (row, tokens), where)


PROPERTIES: dict[str, Property[Case]] = {
    "continues from its state": continued,
    "packed equals alone": alone,
    "no token affects an earlier one": causal,
    "no row affects another": rows_apart,
    "no sequence affects another": sequences_apart,
}


def _undisturbed(trial: Trial[Case], kept: tuple[int | slice, slice], what: str) -> Judgement:
    case, inputs = trial.case, trial.copy()
    # In float16 there is little room, and an implementation may be declared to have no more in other dtypes.
    is_roomy = case.dtype != "fp16" and trial.supports(case.but(options=case.options - {*KINDS["overflow"]} | {"big"}))
    for name, factor in {"x": -LOUD if is_roomy else -1, "B": LOUD if is_roomy else 1, "C": -1, "z": -1}.items():
        if name in inputs and inputs[name].stride(0) != 0:
            distinct(inputs[name]).mul_(factor)[kept] = distinct(trial.inputs[name])[kept]
    out = trial.expectation.by_name(_call(trial, inputs))[OUT]
    return judged(trial, trial.expectation.spliced(trial.result, OUT, kept, out[kept]), what)


def a_sequence(case: Case) -> tuple[int, slice]:
    """A row, and the tokens of one of its sequences. Never the first, if there is another."""
    row = case.seed % case.batch
    spans = list(itertools.pairwise(sorted({0, *cuts_of(case, row), case.length})))
    return row, slice(*random.Random(case.seed).choice(spans[1:] or spans))


def _piece(inputs: Inputs, rows: slice, tokens: slice) -> Inputs:
    def part(name: str, tensor: Tensor) -> Tensor:
        return (tensor[rows, tokens] if name in PER_TOKEN else tensor[rows]).clone(
            memory_format=torch.contiguous_format
        )

    whole = {name: value for name, value in inputs.items() if name not in ("cu_seqlens", "return_varlen_states")}
    return (
        whole | {name: part(name, inputs[name]) for name in PER_ROW if name in inputs} | {"return_final_states": True}
    )


def _call(trial: Trial[Case], inputs: Inputs) -> Any:
    result = trial.call(inputs)
    if fault := wrong_form(result, forms_of(inputs), inputs["x"].device):
        raise CallError(fault)
    return result


def judged(trial: Trial[Any], result: Any, what: str) -> Judgement:
    outcome: Judgement = trial.expectation.judge(result, trial.tf32)
    return outcome.during(what)
