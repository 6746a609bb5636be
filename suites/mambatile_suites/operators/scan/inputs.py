"""A case's tensors, as keyword arguments for `mamba_chunk_scan_combined`."""

import math
import random

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mambatile.ssd.problem import Shape
from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES
from mambatile_suites.core.inputs import Draws, mixed
from mambatile_suites.core.inputs import Inputs as Inputs
from mambatile_suites.core.storage import tensors_of
from mambatile_suites.operators.scan.case import LIMITS, PUBLISHED, Case

# For each regime: the range of a head's typical step, and of its -A. Both are drawn log-uniformly.
REGIMES = {
    "slow": ((3e-4, 1e-1), (1e-2, 1.0)),
    "none": ((1e-2, 1.0), None),
    "fast": ((0.3, 2.0), (1.0, 16.0)),
    "extreme": ((1.0, 10.0), (50.0, 2000.0)),
}
ZERO_STEPS, SPIKES, NEGATIVE_STEPS, IMPULSES = 0.05, 0.03, 0.2, 0.004  # shares of the tokens
SEQUENCES = 4  # in a packed row, unless the case says otherwise
BIG = 2.0**9
PROJECTIONS = {"sliced": ("x", "B", "C"), "wide": ("x", "B", "C", "z", "dt"), "proj": ("z", "x", "B", "C", "dt")}
EXPANDED_AXES = (  # for even seeds, and for odd ones
    {"x": 2, "dt": 2, "A": 0, "dt_bias": 0, "B": 0, "C": 2, "D": 0, "initial_states": 1, "seq_idx": 0},
    {"B": 2, "C": 0, "dt": 0, "z": 2, "D": -1, "initial_states": 0, "seq_idx": 0},
)


def shape_of(case: Case) -> Shape:
    sizes = (case.batch, case.length, case.heads, case.groups, case.headdim, case.dstate)
    dtype = case.dtype if case.options.isdisjoint({"mixB", "mixC", "mixBC"}) else "fp32"  # that the kernels run in
    return Shape(*sizes, getattr(torch, DTYPES[dtype]), "z" in case.options, case.chunk_size)


def cuts_of(case: Case, row: int = 0) -> list[int]:
    """The tokens at which a row's second, third, ... sequence starts. Each row has named cuts one token later."""
    if "packed" not in case.options:
        return []
    row *= "expanded" not in case.options
    end = _end_of(case, row)
    if case.cuts:
        return [min(cut + row, end) for cut in case.cuts]
    chance = random.Random(f"{case.seed} {row}")
    return sorted(1 + int(chance.random() * end) for _ in range((case.sequences or SEQUENCES) - 1))


def _end_of(case: Case, row: int) -> int:
    """Return the token at which a row's padding starts. Each further row has one token less of it."""
    row *= "expanded" not in case.options
    return min(case.length, max(1, case.length * 3 // 4) + row) if "padded" in case.options else case.length


def make_inputs(case: Case, device: torch.device | str) -> Inputs:
    return laid_out(values_of(case, device), case)


def values_of(case: Case, device: torch.device | str) -> Inputs:
    """Each tensor in memory of its own."""
    device, options, dtype = torch.device(device), case.options, getattr(torch, DTYPES[case.dtype])
    tokens, head = (case.batch, case.length), (case.heads, case.headdim)
    draws, scales = Draws(case.seed, device, math.prod(tokens + head)), _scales(case)
    small = dtype if "narrow" in options else torch.float32

    def activation(name: str, *sizes: int) -> Tensor:
        values = draws.normal(name, *tokens, *sizes)
        if name == "z" and "spikes" in options:
            values *= 1 + 99 * (draws.uniform("gates", *values.shape) < SPIKES)
        elif name != "z" and case.decay == PUBLISHED:
            silu(values, inplace=True)  # signed values cancel, which shows more faults than these do
        if name == "x" and "sparse" in options:
            values[:, 1:] *= draws.uniform("sparse", case.batch, case.length - 1, case.heads, 1) < IMPULSES
        return values.mul_(scales.get(name, 1)).to(device, dtype)

    inputs: Inputs = {name: activation(name, case.groups, case.dstate) for name in "BC"}
    inputs |= {"x": activation("x", *head), "chunk_size": case.chunk_size}
    step, A = _steps_and_rates(case, draws)
    step, inputs["A"] = step * scales.get("dt", 1), A.to(device) / scales.get("dt", 1)
    if not options.isdisjoint(LIMITS):
        ordered = step.flatten().clamp(min=0).sort().values
        low, high = (
            quarters / 4 if step.is_meta else ordered[len(ordered) * quarters // 4].item() for quarters in (1, 3)
        )
        inputs["dt_limit"] = (0.0 if "cap" in options else low, math.inf if "floor" in options else high)
    if "softplus" in options:
        inputs["dt_softplus"] = True
        step = (step + torch.log(-torch.expm1(-step))).clamp(min=-1000 if "idle" in options else -30)
    elif "negative" in options:
        step = torch.where(draws.uniform("negative", *step.shape) < NEGATIVE_STEPS, -step, step)
    if "bias" in options:
        bias = draws.normal("dt_bias", case.heads) * (1 if "softplus" in options else step.mean((0, 1)))
        inputs["dt_bias"], step = bias.to(device, small), step - bias
    inputs["dt"] = step.to(device, torch.float32 if "dt32" in options else dtype)
    if options & {"D", "Dp"}:
        inputs["D"] = (draws.normal("D", *head[: 1 + ("Dp" in options)]) * scales.get("D", 1)).to(device, small)
    if "z" in options:
        inputs["z"] = activation("z", *head)
    if "init" in options:
        initial = draws.normal("initial", case.batch, *head, case.dstate) * scales.get("initial", 1)
        inputs["initial_states"] = initial.to(device, small)
    if "packed" in options:
        inputs |= _sequences(case, device)
    inputs |= {name: mixed(name, tensor, case) for name, tensor in tensors_of(inputs).items()}
    if "bias" in options and options.isdisjoint({"softplus", "negative"}):
        inputs["dt"] = _not_below(inputs["dt"], -inputs["dt_bias"].float())
    return inputs | {"return_final_states": "nofinal" not in options}


def _not_below(dt: Tensor, least: Tensor) -> Tensor:
    """Raise each dt that rounding has put below `least`, so that no step is negative before the clamp."""
    form = torch.finfo(dt.dtype)
    return torch.where(dt.float() < least, (least + form.eps * (least.abs() + form.tiny)).to(dt.dtype), dt)


def _scales(case: Case) -> dict[str, float]:
    if "faint" in case.options:
        return dict.fromkeys(("x", "initial"), 2.0**-40)
    if "big" in case.options:  # odd seeds overflow x * B in the state, and even ones C . B in the mixing weights
        small = BIG**-2 / 8
        return {"x": BIG, "B": BIG, "C": small} if case.seed % 2 else {"x": small, "B": BIG, "C": BIG, "initial": 1 / 8}
    if "bigstep" in case.options:
        return {"x": 8 * BIG, "dt": BIG, "B": 1 / BIG, "C": 1 / BIG}
    if "biggate" in case.options:
        return {"x": 2 * BIG, "C": 64, "D": 64, "z": 1 / BIG / 2}
    if "longsteps" in case.options:
        return {"dt": 16, "x": 1 / 16}
    return {}


def _steps_and_rates(case: Case, draws: Draws) -> tuple[Tensor, Tensor]:
    """The steps d that the call should arrive at, and A."""
    noise = draws.normal("dt", case.batch, case.length, case.heads)
    if case.decay == PUBLISHED:
        step, rate = softplus(noise), 1 + 15 * draws.uniform("A", case.heads)
    else:
        names = list(REGIMES) if case.decay == "mixed" else [case.decay]
        regimes = [REGIMES[names[(head + case.seed) % len(names)]] for head in range(case.heads)]
        positions = draws.uniform("A", case.heads, 2)
        typical, rate = (_between([each[i] for each in regimes], positions[:, i]) for i in (0, 1))
        step = typical * torch.exp(noise / 2) * (draws.uniform("zero", *noise.shape) >= ZERO_STEPS)
    if "spikes" in case.options and "bigstep" not in case.options:
        chance = draws.uniform("spikes", *noise.shape) / SPIKES
        step = torch.where(chance < 1, 30 + 170 * chance, step)
    if "idle" in case.options:  # half of each row and head, in one run that may wrap around
        token = torch.arange(case.length, device=step.device)[:, None] / case.length
        step = step * ((token + draws.uniform("idle", case.batch, 1, case.heads)) % 1 < 0.5)
    return step, -rate


def _between(ranges: list[tuple[float, float] | None], position: Tensor) -> Tensor:
    rows = [(0.0, 0.0) if ends is None else (ends[0], math.log(ends[1] / ends[0])) for ends in ranges]
    low, span = torch.tensor(rows, device=position.device).unbind(1)
    return low * torch.exp(position * span)


def _sequences(case: Case, device: torch.device) -> Inputs:
    dtype = torch.int64 if "int64" in case.options else torch.int32
    cuts = torch.tensor([cuts_of(case, row) for row in range(case.batch)], dtype=torch.int64)
    labels = torch.searchsorted(cuts, torch.arange(case.length).repeat(case.batch, 1), right=True)
    if "falling" in case.options:
        labels = torch.where(labels > 0, cuts.shape[1] + 1 - labels, 0)
    if "padded" in case.options:
        labels[torch.arange(case.length) >= torch.tensor([[_end_of(case, row)] for row in range(case.batch)])] = -1
    inputs: Inputs = {"seq_idx": labels.to(device, dtype)}
    if "varlen" in case.options:
        ends = [0, *cuts_of(case), _end_of(case, 0)]
        ends = ends[:-1] if "early" in case.options and len(ends) > 2 else ends
        inputs |= {"cu_seqlens": torch.tensor(ends).to(device, dtype), "return_varlen_states": True}
    return inputs


def laid_out(inputs: Inputs, case: Case) -> Inputs:
    options, misaligned = case.options, "misaligned" in case.options
    tensors = tensors_of(inputs)
    view = next((view for option, view in views.BY_OPTION.items() if option in options), views.contiguous)
    shared = next((names for option, names in PROJECTIONS.items() if option in options), ())
    shared = tuple(name for name in shared if name in tensors and tensors[name].dtype == inputs["x"].dtype)
    laid = {name: view(tensor, misaligned) for name, tensor in tensors.items() if name not in shared}
    if shared:
        width = 64 * math.ceil(1.25 * 2**31 / case.length / 64) if "wide" in options else 0
        laid |= zip(shared, views.slices([tensors[name] for name in shared], misaligned, width), strict=True)
    if "expanded" in options:
        axes = EXPANDED_AXES[case.seed % 2]
        laid |= {name: views.expanded(laid[name], axis) for name, axis in axes.items() if name in laid}
    return inputs | laid
