"""What a call should return, from the float64 scan, and how far a result is from it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from mambatile_reference import chunked, scan
from mambatile_suites.core import bounds
from mambatile_suites.core.bounds import SUM_EPS, Compared, Expected, Judgement, Precision, precision_of
from mambatile_suites.core.inputs import Inputs

OUT, STATE, STATES = "The output", "The final state", "The sequences' state"
Forms = dict[str, tuple[tuple[int, ...], torch.dtype]]  # of the results, in their order
LEAST_CHUNK = 256  # implementations may take chunk_size as a hint, so G is summed over no fewer tokens
# log(1 + exp(dt)) and a sigmoid by way of tanh are right to float32's eps of 1, not of their small results. So in the
# scans that scale the bounds, such a step and sigmoid count as larger by this, over the dtype's eps.
ACTIVATION_ERROR = 2.0**-23
IS_REAL = "is_real"  # among the inputs, (batch, length): where false, a token only fills its row up, and has no step
CHUNKS = (16, 32, 64, 128)  # of the reference


class Reference:
    """The blocks of a call's results or of its gradients, which `compute` makes from the log-decays."""

    def __init__(self, inputs: Inputs, compute: Callable[[Tensor], Iterator[Expected]]) -> None:
        self._inputs, self._compute = inputs, compute
        self._is_kept = max(inputs[name].numel() for name in "xB") <= bounds.KEPT

    def blocks(self) -> Iterator[Expected]:
        return iter(self._kept) if self._is_kept else self._compute(exact_log_decays(self._inputs))

    def judge(self, results: Mapping[str, Compared], widen: float) -> dict[str, Judgement]:
        """The drift term of the bounds takes a second scan, which results within the rest of them are spared."""
        found = bounds.judge_blocks(self.blocks(), results, widen)
        if not any(each.fault for each in found.values()):
            return found
        return bounds.judge_blocks(self._kept_with_drift if self._is_kept else self._with_drift(), results, widen)

    def _with_drift(self) -> Iterator[Expected]:
        return map(Expected.with_drift, self.blocks(), self._compute(drifted_log_decays(self._inputs)))

    @cached_property
    def _kept(self) -> list[Expected]:
        return list(self._compute(exact_log_decays(self._inputs)))

    @cached_property
    def _kept_with_drift(self) -> list[Expected]:
        return list(self._with_drift())


class Expectation:
    """It reads the inputs whenever it judges, so they must not change."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.forms = inputs, forms_of(inputs)
        self.reference = Reference(inputs, partial(blocks_of_scan, inputs))

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        """Hold a call's result to the scan's, or to `other`, a result that has passed."""
        if fault := wrong_form(result, self.forms, self.inputs["x"].device):
            return Judgement(fault)
        precision, others = precision_of_call(self.inputs, tf32), {} if other is None else self._by_head(other)
        compared = {name: Compared(each, precision, others.get(name)) for name, each in self._by_head(result).items()}
        return bounds.together(self.reference.judge(compared, widen).values())

    def spliced(self, result: Any, name: str, where: Any, values: Tensor) -> Any:
        """A copy of a result, with other values in part of one tensor."""
        tensors = {key: tensor.clone() for key, tensor in self.by_name(result).items()}
        tensors[name][where] = values
        return tuple(tensors.values()) if len(tensors) > 1 else tensors[OUT]

    def by_name(self, result: Any) -> dict[str, Any]:
        return dict(zip(self.forms, result if len(self.forms) > 1 else [result], strict=True))

    def _by_head(self, result: Any) -> dict[str, Tensor]:
        return {name: each if name == OUT else each.transpose(1, 2) for name, each in self.by_name(result).items()}


def precision_of_call(inputs: Inputs, tf32: bool) -> Precision:
    """Return that of the coarsest operand: a kernel may multiply in any operand's dtype."""
    return bounds.coarsest(precision_of(inputs[name].dtype, tf32) for name in "xBCz" if inputs.get(name) is not None)


def padding_of(inputs: Inputs) -> Tensor | None:
    """Return (batch, length, 1, 1), true where seq_idx is negative or cu_seqlens has ended. It is not judged."""
    if inputs.get("seq_idx") is None:
        return None
    padding: Tensor = inputs["seq_idx"] < 0
    if inputs.get("return_varlen_states"):
        padding |= torch.arange(padding.shape[1], device=padding.device) >= inputs["cu_seqlens"][-1]
    return padding[..., None, None]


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
        # mamba_ssm rounds the sequences' states to x's dtype. Keeping them in float32 loses nothing.
        is_wide = name == STATES and isinstance(tensor, Tensor) and tensor.dtype == torch.float32
        if fault := bounds.wrong_form(name, tensor, shape, torch.float32 if is_wide else dtype, device):
            return fault
    return None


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
    d = scan.steps(inputs["dt"], inputs.get("dt_bias"), inputs.get("dt_softplus", False), limit)
    return d.masked_fill(~inputs[IS_REAL][..., None], 0) if IS_REAL in inputs else d


def blocks_of_scan(inputs: Inputs, log_decay: Tensor) -> Iterator[Expected]:
    """Yield the output, block after block, and then the states."""
    x, B, padding = inputs["x"], inputs["B"], padding_of(inputs)
    batch, length, heads, headdim = x.shape
    groups, dstate = B.shape[2:]
    d, span = _steps(inputs), max(LEAST_CHUNK, inputs["chunk_size"])
    decay_sum = decay_sums(d, inputs["A"], span)
    slack = ACTIVATION_ERROR / precision_of_call(inputs, tf32=True).eps
    # Pairs of tokens cost more in a long chunk, and states in a short one.
    chunk = min(CHUNKS, key=lambda size: 4 * size + headdim * dstate / size)
    width = heads * max(headdim, chunk, headdim * dstate // chunk, dstate * groups // heads)
    stride = chunk * max(1, bounds.BLOCK // (batch * width * chunk))

    def blocks_of(begin: int, end: int) -> Iterator[slice]:
        return (slice(start, min(start + stride, end)) for start in range(begin, end, stride))

    def terms(tokens: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rates, steps = log_decay[:, tokens], three(d[:, tokens], slack * inputs.get("dt_softplus", False))
        return torch.cat([rates, rates, 2 * rates]), steps, three(x[:, tokens]), three(B[:, tokens])

    initial = inputs.get("initial_states")
    state = first = three(x.new_zeros(batch, heads, headdim, dstate) if initial is None else initial)
    for tokens in blocks_of(0, length):
        y, state = chunked.recurrence(*terms(tokens), three(inputs["C"][:, tokens]), state, chunk)
        # Each of up to a chunk's tokens brings its x, times an intermediate that may have underflowed.
        seen = (torch.arange(tokens.start, tokens.stop, device=x.device) + 1).clamp(max=span)
        reach = 1 + seen[:, None, None] * x[:, tokens].abs().mean(dtype=torch.float64).clamp(min=1)
        underflows = reach * (1 + inputs["C"][:, tokens].double().abs().sum(3).amax(2))[..., None, None]
        earlier = _from_earlier_tokens(inputs, tokens, y.chunk(3)[1], d) if x.dtype == torch.float16 else None
        if inputs.get("D") is not None:
            y = y + three(inputs["D"].double().reshape(heads, -1) * x[:, tokens])
        if inputs.get("z") is not None:
            z = inputs["z"][:, tokens].double()
            y, underflows = y * three(silu(z), slack * z.abs()), underflows * silu(z).abs()
        out = Expected(OUT, ("batch", "token", "head", "channel"), *apart(y), 1 + underflows, decay_sum, tokens.start)
        yield replace(out, earlier=earlier).apart_from(None if padding is None else padding[:, tokens])

    def sequence_state(begin: int, end: int) -> Tensor:
        state = first * (begin == 0 < end)
        for tokens in blocks_of(begin, end):
            state = chunked.state_after(*terms(tokens), state)
        return state

    forms, axes = forms_of(inputs), ("channel", "head", "dstate")
    if STATE in forms:
        final = Expected(STATE, ("batch", *axes), *apart(state.transpose(1, 2)), reach[-1], decay_sum)
        yield final.apart_from(None if padding is None else padding[:, -1:])
    if STATES in forms:
        each = torch.stack([*itertools.starmap(sequence_state, itertools.pairwise(inputs["cu_seqlens"].tolist()))], 1)
        yield Expected(STATES, ("sequence", *axes), *apart(each.flatten(0, 1).transpose(1, 2)), reach[-1], decay_sum)


def _from_earlier_tokens(inputs: Inputs, tokens: slice, magnitude: Tensor, d: Tensor) -> Tensor:
    """Return the magnitude of the output without each token's own term, which passes through no state."""
    x, B, C = (inputs[name][:, tokens].double() for name in "xBC")
    scores = (B * C).abs().sum(3).repeat_interleave(x.shape[2] // B.shape[2], 2)
    earlier: Tensor = (magnitude - (scores * d[:, tokens].abs())[..., None] * x.abs()).clamp_(min=0)
    return earlier if inputs.get("z") is None else earlier * silu(inputs["z"][:, tokens].double()).abs()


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
