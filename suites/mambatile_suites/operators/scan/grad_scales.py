"""The float64 gradients of one call, each with the scales of its error. docs/method.md derives them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from mambatile_reference import gradients, scan
from mambatile_suites.core import bounds
from mambatile_suites.core.bounds import SUM_EPS, Expected
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.operators.scan.expectation import (
    ACTIVATION_ERROR,
    LEAST_CHUNK,
    apart,
    decay_sums,
    padding_of,
    precision_of_call,
    three,
)

SHORT_CHUNK, LONG_CHUNK = 64, 256  # a short one does the least work, and a long one needs the fewest launches
STRIDE = 32  # tokens that are pooled, to sum over a token's neighbourhood
DEVIATIONS = 2.0  # a sum's magnitude, in units of its spread
EDGE = 2.0**-20  # a float32 step this near a limit, relative to it, may have fallen on either side
TOKENS = ("batch", "token", "head", "channel")
GROUPS = ("batch", "token", "group", "dstate")
HEADS = ("", "", "head", "channel")


class Steps(NamedTuple):
    d: Tensor
    slope: Tensor  # of d by dt; 0 where it is clamped
    steepest: Tensor  # what an implementation's slope may be at most
    doubt: Tensor  # by how much that may differ, where d lies on a limit


class Neighbourhood(NamedTuple):
    """For each stride of tokens, all that may share a chunk with it."""

    length: int
    chunk: int

    def strides(self, values: Tensor) -> Tensor:
        """(batch, stride, token in it, head)"""
        return torch.unflatten(pad(values, (0, 0, 0, -self.length % STRIDE)), 1, (-1, STRIDE))

    def around(self, pooled: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """From a value for each stride to one for each token."""
        reach = min(math.ceil(self.chunk / STRIDE), pooled.shape[1])
        near = reduce(pad(pooled, (0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1), -1)
        return near.repeat_interleave(STRIDE, 1)[:, : self.length]


class Scales:
    def __init__(self, inputs: Inputs, log_decay: Tensor) -> None:
        self.inputs, x = inputs, inputs["x"]
        self.length = x.shape[1]
        self.slack = ACTIVATION_ERROR / precision_of_call(inputs, tf32=True).eps
        self.steps, self.A = _steps(inputs, self.slack), inputs["A"].double()
        self.log_decay, self.padding = log_decay, padding_of(inputs)
        self.near = Neighbourhood(self.length, max(LEAST_CHUNK, inputs["chunk_size"]))
        self.decay_sum = decay_sums(self.steps.d, self.A, self.near.chunk)
        self.dout = inputs["dout"] if inputs.get("dout") is not None else x.new_zeros(()).expand_as(x)
        self.D = None if inputs.get("D") is None else inputs["D"].double().reshape(x.shape[2], -1)
        # An intermediate that underflows is then multiplied with some of these factors.
        factors = (inputs.get(name) for name in ("x", "B", "C", "z", "initial_states", "dout"))
        self.gain = (
            2 * self.steps.d.amax().clamp(min=1) * math.prod(_size(each) for each in factors if each is not None)
        )

    def blocks(self) -> Iterator[Expected]:
        """Yield the gradients that have x's or B's size in blocks, the last tokens first, and then the others."""
        inputs, x, B = self.inputs, self.inputs["x"], self.inputs["B"]
        width = max(x[:, 0].numel(), B[:, 0].numel())
        size = SHORT_CHUNK if width * self.length <= bounds.KEPT else LONG_CHUNK
        chunks = [slice(start, start + size) for start in range(0, self.length, size)]
        stride = size * max(1, bounds.BLOCK // (width * size))

        zero = x.new_zeros(len(x), *x.shape[2:], B.shape[3])
        ends = (
            three(zero if inputs.get(name) is None else inputs[name]) for name in ("initial_states", "dfinal_states")
        )
        wide: defaultdict[str, list[Tensor]] = defaultdict(list)
        narrow: defaultdict[str, list[Tensor]] = defaultdict(list)
        skipped = x.new_zeros(2, *x.shape[2:], dtype=torch.float64)
        for tokens, found in gradients.backward(self._terms, chunks, *ends):
            dy = self._dy(tokens)
            for name, values in self._by_element(tokens, found, dy).items():
                wide[name].append(values)
            for name, values in self._by_token(tokens, found, dy).items():
                narrow[name].append(values)
            if self.D is not None:
                skipped += (dy * three(x[:, tokens])).unflatten(0, (3, -1))[::2].sum((1, 2))
            if tokens.start % stride == 0:
                for name in list(wide):
                    yield self._block(name, torch.cat(wide.pop(name)[::-1], 1), tokens.start)

        yield self._block("initial_states", found.dstate.transpose(1, 2), 0)
        yield from self._of_steps({name: torch.cat(narrow.pop(name)[::-1], 1) for name in list(narrow)})
        if self.D is not None:
            exact, squares = skipped.sum(2, keepdim=True) if inputs["D"].ndim == 1 else skipped
            yield self._sum("D", exact, torch.maximum(squares, exact.square()).sqrt(), self._floor(x[..., 0, :]))

    def _dy(self, tokens: slice) -> Tensor:
        """The cotangent before the gate."""
        dy = three(self.dout[:, tokens])
        if self.inputs.get("z") is None:
            return dy
        z = self.inputs["z"][:, tokens].double()
        return dy * three(silu(z), self.slack * z.abs())

    def _terms(self, tokens: slice) -> gradients.Terms:
        rates = self.log_decay[:, tokens]
        d = three(self.steps.d[:, tokens], self.slack * self.inputs.get("dt_softplus", False))
        x, B, C = (three(self.inputs[name][:, tokens]) for name in "xBC")
        return gradients.Terms(torch.cat([rates, rates, 2 * rates]), d, x, B, C, self._dy(tokens))

    def _by_element(self, tokens: slice, found: gradients.Backward, dy: Tensor) -> dict[str, Tensor]:
        x, y, values = self.inputs["x"][:, tokens], found.y, {"x": found.dx, "B": found.dB, "C": found.dC}
        if self.D is not None:
            y, values["x"] = y + three(self.D * x), found.dx + dy * three(self.D.expand(len(x), 1, -1, -1))
        if self.inputs.get("z") is not None:
            z = self.inputs["z"][:, tokens].double()
            rising, falling = z.sigmoid(), (-z).sigmoid()
            slope = rising * (1 + z * falling)  # whose terms cancel near z = -1.3
            most = rising * (1 + z.abs() * falling) + self.slack * (1 + z.abs())
            values["z"] = y * three(self.dout[:, tokens]) * three(slope, most - slope.abs())
        return values

    def _by_token(self, tokens: slice, found: gradients.Backward, dy: Tensor) -> dict[str, Tensor]:
        """The log-decay's gradient is also a running sum of `rows` minus `columns`."""
        x = self.inputs["x"][:, tokens].double()
        (reads, _, read_squares), (dy, _, _) = (dy * found.y).chunk(3), dy.chunk(3)
        (dd, _, dd_squares), (dlog, _, dlog_squares) = found.dd.chunk(3), found.dlog_decay.chunk(3)
        writes, d = x * found.dx[: len(x)], self.steps.d[:, tokens]
        spreads = read_squares.sum(3) + dd_squares * (d + self.slack * self.inputs.get("dt_softplus", False)).square()
        variance = torch.maximum(spreads, (reads.square() + writes.square()).sum(3))
        if self.D is not None:  # rows may be taken from the output, which is rounded with D * x in it
            variance = variance + (dy * self.D * x).square().sum(3)
        return {
            "dd": dd,
            "dlog": dlog,
            "dd variance": torch.maximum(dd_squares, dd.square()),
            "dlog variance": torch.maximum(dlog_squares, dlog.square()),
            "rows": reads.sum(3),
            "columns": d * dd,
            "variance": variance,
        }

    def _of_steps(self, tokens: dict[str, Tensor]) -> list[Expected]:
        """The gradients of dt, A and dt_bias."""
        near, (d, slope, steepest, doubt), rate = self.near, self.steps, self.A.abs()
        rows, columns, variance = tokens["rows"], tokens["columns"], tokens["variance"]
        # Errors that reach a token through the states, and those of the running sum within its chunk.
        carried = near.around(near.strides(tokens["dlog variance"]).amax(2), torch.amax).sqrt()
        aligned = near.strides(rows).sum(2).square() + near.strides(columns).sum(2).square()
        summed = near.around(torch.maximum(near.strides(variance).sum(2), aligned), torch.sum).sqrt()

        # A running sum in float32 may also span the whole row.
        digits = 2 * SUM_EPS / precision_of_call(self.inputs, tf32=False).eps
        carried = carried + digits * (variance.sum(1, keepdim=True).sqrt() + carried.amax(1, keepdim=True))

        def spread_of_sum(weights: Tensor) -> Tensor:
            """Of weights times the log-decay's gradient. One rounding reaches many tokens, so their errors add up."""
            reach = near.around(near.strides(weights).sum(2), torch.sum)
            within = torch.maximum(
                (variance * reach.square()).sum((0, 1)), _energy(rows * reach) + _energy(columns * reach)
            )
            return torch.hypot((weights * carried).sum((0, 1)), within.sqrt()) / DEVIATIONS

        dstep = tokens["dd"] + self.A * tokens["dlog"]
        spread = steepest * (tokens["dd variance"] + rate.square() * (carried.square() + summed.square())).sqrt()
        state = self.inputs["x"].shape[3] * self.inputs["B"].shape[3]
        floor = self.gain * math.sqrt(self.length * state)
        dlog_floor = floor * math.sqrt(min(self.length, near.chunk))
        dt_floor = (1 + steepest * (floor + rate * dlog_floor))[..., None]
        leeway = doubt * dstep.abs()
        exact, spread = (slope * dstep)[..., None], spread[..., None]
        dt = Expected(
            title("dt"),
            (*TOKENS[:3], ""),
            exact,
            DEVIATIONS * spread,
            spread,
            dt_floor,
            self.decay_sum,
            leeway=leeway[..., None],
        )

        steps = d + self.slack * self.inputs.get("dt_softplus", False)
        direct = torch.maximum(
            (steepest.square() * tokens["dd variance"]).sum((0, 1)), _energy(steepest * tokens["dd"])
        )
        bias_spread = torch.hypot(direct.sqrt(), rate * spread_of_sum(steepest))
        return [
            dt.apart_from(self.padding),
            self._sum("A", (d * tokens["dlog"]).sum((0, 1)), spread_of_sum(steps), dlog_floor * (1 + d.sum((0, 1)))),
            self._sum("dt_bias", exact.sum((0, 1)), bias_spread, dt_floor.sum((0, 1)), leeway.sum((0, 1))),
        ]

    def _block(self, name: str, stacked: Tensor, start: int) -> Expected:
        (heads, headdim), (groups, dstate) = self.inputs["x"].shape[2:], self.inputs["B"].shape[2:]
        axes, decay_sum, terms = TOKENS, self.decay_sum, dstate
        if name in ("B", "C"):
            axes, terms = GROUPS, headdim * heads // groups
            decay_sum = decay_sum.unflatten(2, (groups, -1)).amax(3)
        elif name == "initial_states":
            axes, terms = ("batch", "channel", "head", "dstate"), 1
        block = Expected(
            title(name), axes, *apart(stacked), self.gain * math.sqrt(self.length * terms), decay_sum, start
        )
        if self.padding is None or name == "initial_states":
            return block
        return block.apart_from(self.padding[:, start : start + stacked.shape[1]])

    def _sum(self, name: str, exact: Tensor, spread: Tensor, floor: Tensor, leeway: Tensor | None = None) -> Expected:
        """A gradient that is summed over batch and tokens."""

        def shaped(values: Tensor) -> Tensor:
            return values.reshape(1, 1, len(self.A), -1) if values.ndim else values

        axes = HEADS if self.inputs.get(name) is not None and self.inputs[name].ndim > 1 else (*HEADS[:3], "")
        exact, spread, floor, leeway = map(shaped, (exact, spread, floor, 0 * exact if leeway is None else leeway))
        decay_sum = self.decay_sum.amax(0, keepdim=True)
        return Expected(title(name), axes, exact, DEVIATIONS * spread, spread, floor, decay_sum, leeway=leeway)

    def _floor(self, terms: Tensor) -> Tensor:
        return self.gain * math.sqrt(terms.numel())


def title(name: str) -> str:
    return f"The gradient of {name}"


def _steps(inputs: Inputs, slack: float) -> Steps:
    low, high = inputs.get("dt_limit", (0.0, math.inf))
    has_softplus = inputs.get("dt_softplus", False)
    free = scan.steps(inputs["dt"], inputs.get("dt_bias"), has_softplus, (-math.inf, math.inf))
    slope = -torch.expm1(-free) if has_softplus else torch.ones_like(free)
    # The default limit of 0 is no edge, unless that would fail a function for using this PyTorch's clamp().
    on_edge = torch.zeros_like(free, dtype=torch.bool)
    for limit in [low] * (low != 0 or _clamp_stops_on_a_limit()) + [high] * (high != math.inf):
        on_edge |= (free - limit).abs() <= EDGE * abs(limit) + 2 * ACTIVATION_ERROR * has_softplus
    inside = (low <= free) & (free <= high)
    return Steps(
        free.clamp(low, high), slope * inside, (slope + slack * has_softplus) * (inside | on_edge), slope * on_edge
    )


@cache
def _clamp_stops_on_a_limit() -> bool:
    """In PyTorch 2.13 a value that lies on a limit passes its gradient on, and in 2.16 it does not."""
    with torch.inference_mode(False), torch.enable_grad():
        zero = torch.zeros((), device="cpu", requires_grad=True)
        return not torch.autograd.grad(zero.clamp(0, math.inf), zero)[0]


def _size(tensor: Tensor) -> Tensor:
    """The root mean square of its first tokens, or 1 if that is more."""
    return tensor[:, : 4 * LONG_CHUNK].float().square().mean().sqrt().clamp(min=1).double()


def _energy(terms: Tensor) -> Tensor:
    """For each head: the sum of the terms' squares, or of the squares of sums of neighbours, whichever is most.

    Terms of one sign share their rounding errors, or are all truncated the same way.
    """
    sums = terms.flatten(0, 1)
    most = sums.square().sum(0)
    while len(sums) > 1:
        sums = pad(sums, (0, 0, 0, -len(sums) % 4)).unflatten(0, (-1, 4)).sum(1)
        most = torch.maximum(most, sums.square().sum(0))
    return most
