"""What a call should return, from the float64 scan, and how far a result is from it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from mambatile_reference import scan
from mambatile_reference.gradients import state_after
from mambatile_suites.core.bounds import SUM_EPS, Expected, Judgement, assess, precision_of
from mambatile_suites.core.inputs import Inputs

OUT, STATE, STATES = "The output", "The final state", "The sequences' state"
Forms = dict[str, tuple[tuple[int, ...], torch.dtype]]  # of the results, in their order
LEAST_CHUNK = 256  # implementations may take chunk_size as a hint, so G is summed over no fewer tokens
WHOLE_SCAN = 5000  # tokens; a longer case is scanned in three windows
WHOLE_SCAN_WORK = 2**31  # likewise one with more tokens times state elements
WINDOW = 192  # so that each holds a chunk's edge
# log(1 + exp(dt)) and a sigmoid by way of tanh are right to float32's eps of 1, not of their small results. So in the
# scans that scale the bounds, such a step and sigmoid count as larger by this, over the dtype's eps.
ACTIVATION_ERROR = 2.0**-23
BLOCK = 2**24  # elements that are widened to float64 at once


@dataclass(frozen=True)
class Expectation:
    inputs: Inputs
    forms: Forms
    parts: list[Expected]

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        """Hold a call's result to the scan's, or to `other`, a result that has passed."""
        if fault := wrong_form(result, self.forms, self.inputs["x"].device):
            return Judgement(fault)
        outcome = self._judge(self.parts, result, tf32, other, widen)
        return self._judge(self._parts_with_drift, result, tf32, other, widen) if outcome.fault else outcome

    @cached_property
    def _parts_with_drift(self) -> list[Expected]:
        """The parts with their whole bounds. That takes a second scan, which a result within the rest is spared."""
        drifted = _expect(self.inputs, drifted_log_decays(self.inputs)).parts
        return list(map(Expected.with_drift, self.parts, drifted))

    def _judge(self, parts: list[Expected], result: Any, tf32: bool, other: Any, widen: float) -> Judgement:
        tensors, precision = self.by_name(result), precision_of(self.inputs["x"].dtype, tf32)
        assessments, errors = [], []
        for part in parts:
            actual = _covered(tensors[part.name], part)
            target = part.exact if other is None else _covered(self.by_name(other)[part.name], part)
            assessments.append(assess(actual, target, part, precision, widen))
            if part.name == OUT:
                errors.append(((actual - part.exact).square().sum().item(), part.exact.square().sum().item()))
        faults = [assessment.fault for assessment in assessments if assessment.fault]
        if not faults and len(errors) > 1 and not (finite := tensors[OUT].isfinite().flatten(2).all(2)).all():
            faults.append("{} is not finite at batch {}, token {}.".format(OUT, *(~finite).nonzero()[0].tolist()))
        lost, size = map(math.fsum, zip(*errors, strict=True))
        return Judgement(
            "\n".join(faults) or None,
            max(assessment.element_share for assessment in assessments),
            max(assessment.tensor_share for assessment in assessments),
            math.sqrt(lost / size if size else lost),
        )

    def spliced(self, result: Any, name: str, where: Any, values: Tensor) -> Any:
        """A copy of a result, with other values in part of one tensor."""
        tensors = {key: tensor.clone() for key, tensor in self.by_name(result).items()}
        tensors[name][where] = values
        return tuple(tensors.values()) if len(tensors) > 1 else tensors[OUT]

    def by_name(self, result: Any) -> dict[str, Any]:
        return dict(zip(self.forms, result if len(self.forms) > 1 else [result], strict=True))


def forms_of(inputs: Inputs) -> Forms:
    x = inputs["x"]
    state = (*x.shape[2:], inputs["B"].shape[3])
    forms = {OUT: (tuple(x.shape), x.dtype)}
    if inputs.get("return_final_states"):
        forms[STATE] = ((len(x), *state), torch.float32)
    if inputs.get("return_varlen_states"):
        forms[STATES] = ((len(inputs["cu_seqlens"]) - 1, *state), x.dtype)
    return forms


def wrong_form(result: Any, forms: Forms, device: torch.device) -> str | None:
    if len(forms) > 1 and not (isinstance(result, tuple | list) and len(result) == len(forms)):
        given = (
            type(result).__name__ + f" of {len(result)}" if isinstance(result, tuple | list) else type(result).__name__
        )
        wanted = ", ".join(name.removeprefix("The ") for name in forms)
        return f"It returned {given}, not the {'triple' if len(forms) > 2 else 'pair'} ({wanted})."
    for (name, (shape, dtype)), tensor in zip(forms.items(), result if len(forms) > 1 else [result], strict=True):
        if not isinstance(tensor, Tensor):
            return f"{name} is {type(tensor).__name__}, not a tensor."
        # mamba_ssm rounds the sequences' states to x's dtype. Keeping them in float32 loses nothing.
        right = (shape, torch.float32 if name == STATES and tensor.dtype == torch.float32 else dtype, device)
        if (form := (tuple(tensor.shape), tensor.dtype, tensor.device)) != right:
            return "{} is {} of {} on {}, not {} of {} on {}.".format(name, *form, *right)
    return None


def expect(inputs: Inputs) -> Expectation:
    return _expect(inputs, exact_log_decays(inputs))


def exact_log_decays(inputs: Inputs) -> Tensor:
    return scan.log_decays(_steps(inputs), inputs["A"], inputs.get("seq_idx"))


def drifted_log_decays(inputs: Inputs) -> Tensor:
    """Return A * d plus the most that a float32 running sum can lose when it adds that token.

    An addition is off by half a unit in the last place of the sum at most, and by no more than the term itself.
    """
    terms = (inputs["A"].double() * _steps(inputs)).abs()
    sums = _sums_over(terms, max(LEAST_CHUNK, inputs["chunk_size"]))
    return exact_log_decays(inputs) + torch.minimum(SUM_EPS / 2 * sums, terms)


def _steps(inputs: Inputs) -> Tensor:
    limit = inputs.get("dt_limit", (0.0, math.inf))
    return scan.steps(inputs["dt"], inputs.get("dt_bias"), inputs.get("dt_softplus", False), limit)


def _expect(inputs: Inputs, log_decay: Tensor) -> Expectation:
    x, B = inputs["x"], inputs["B"]
    batch, length, heads, headdim = x.shape
    shape = (batch, heads, headdim, B.shape[3])
    d, chunk = _steps(inputs), max(LEAST_CHUNK, inputs["chunk_size"])
    decay_sum = decay_sums(d, inputs["A"], chunk)

    slack = ACTIVATION_ERROR / precision_of(x.dtype, tf32=True).eps

    def terms(tokens: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rates, steps = log_decay[:, tokens], three(d[:, tokens], slack * inputs.get("dt_softplus", False))
        return torch.cat([rates, rates, 2 * rates]), steps, three(x[:, tokens]), three(B[:, tokens])

    def skip(state: Tensor, begin: int, end: int) -> Tensor:
        stride = max(1, BLOCK // max(x[:, 0].numel(), B[:, 0].numel()))
        for start in range(begin, end, stride):
            state = state_after(*terms(slice(start, min(start + stride, end))), state)
        return state

    initial = inputs.get("initial_states")
    first = three(x.new_zeros(shape) if initial is None else initial)
    state, position, parts = first, 0, []
    for tokens in _windows(length, math.prod(shape)):
        state = skip(state, position, tokens.start)
        y, state = scan.recurrence(*terms(tokens), three(inputs["C"][:, tokens]), state)
        position = tokens.stop

        # Each of up to a chunk's tokens brings its x, times an intermediate that may have underflowed.
        seen = (torch.arange(tokens.start, tokens.stop, device=x.device) + 1).clamp(max=chunk)
        reach = 1 + seen[:, None, None] * x[:, tokens].double().abs().mean().clamp(min=1)
        underflows = reach * (1 + inputs["C"][:, tokens].double().abs().sum(3).amax(2))[..., None, None]
        if inputs.get("D") is not None:
            y = y + three(inputs["D"].double().reshape(heads, -1) * x[:, tokens])
        if inputs.get("z") is not None:
            z = inputs["z"][:, tokens].double()
            y, underflows = y * three(silu(z), slack * z.abs()), underflows * silu(z).abs()
        axes = ("batch", "token", "head", "channel")
        parts.append(Expected(OUT, axes, *apart(y), 1 + underflows, decay_sum, tokens.start))

    forms = forms_of(inputs)
    if STATE in forms:
        axes = ("batch", "channel", "head", "dstate")
        parts.append(Expected(STATE, axes, *apart(state.transpose(1, 2)), reach[-1], decay_sum))
    if STATES in forms:
        spans = itertools.pairwise(inputs["cu_seqlens"].tolist())
        each = torch.stack([skip(first * (begin == 0 < end), begin, end) for begin, end in spans], dim=1)
        axes = ("sequence", "channel", "head", "dstate")
        parts.append(Expected(STATES, axes, *apart(each.flatten(0, 1).transpose(1, 2)), reach[-1], decay_sum))
    return Expectation(inputs, forms, parts)


def decay_sums(d: Tensor, A: Tensor, chunk: int) -> Tensor:
    """G, for each batch row and head."""
    return _sums_over((A.double() * d).abs(), chunk).amax(1)[:, None, :, None]


def _sums_over(terms: Tensor, chunk: int) -> Tensor:
    """For each token, the sum of the `chunk` terms that end with it."""
    sums = pad(terms.cumsum(1), (0, 0, chunk, 0))
    return sums[:, chunk:] - sums[:, :-chunk]


def three(values: Tensor, slack: Tensor | float = 0.0) -> Tensor:
    """The values, their magnitudes and their squares, stacked as batch rows so that one scan does all three."""
    values = values.double()
    magnitudes = values.abs() + slack
    return torch.cat([values, magnitudes, magnitudes.square()])


def apart(stacked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    exact, magnitude, squares = stacked.chunk(3)
    return exact, magnitude, squares.sqrt()


def _windows(length: int, state_size: int) -> Iterator[slice]:
    if length <= 3 * WINDOW or (length <= WHOLE_SCAN and length * state_size <= WHOLE_SCAN_WORK):
        yield slice(0, length)
    else:
        yield from (slice(start, start + WINDOW) for start in (0, (length - WINDOW) // 2, length - WINDOW))


def _covered(tensor: Tensor, part: Expected) -> Tensor:
    tensor = tensor.detach()
    return tensor[:, part.start : part.start + part.exact.shape[1]] if part.name == OUT else tensor.transpose(1, 2)
