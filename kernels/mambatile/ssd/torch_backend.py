"""The `torch` backend: the chunked form in float32 PyTorch. Any device, packed sequences, gradients.

Within a chunk, with g the running sum of A * d and S the state at the chunk's start:

    y[t] = exp(g[t]) S C[t]  +  sum over s <= t of exp(g[t] - g[s]) (C[t] . B[s]) d[s] x[s]
    S[t] = exp(g[t]) S       +  sum over s <= t of exp(g[t] - g[s]) d[s] outer(x[s], B[s])

No chunk crosses a sequence, in any row. Each g[t] - g[s] is summed from its own terms (a segment sum): the difference
of two float32 running sums would lose the small decays that follow a large one.
"""

import itertools
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from mambatile.runtime.registration import transform_obstacle
from mambatile.ssd.problem import Result, ScanProblem

CHUNK = 64


def forward(problem: ScanProblem) -> Result:
    with _without_autocast(problem.x.device):
        out, final, last_states = _scan(problem)
        if problem.z is not None:
            out = out * silu(problem.z.float())
    dtype = problem.x.dtype
    return Result(out.to(dtype), final, None if problem.cu_seqlens is None else last_states.to(dtype))


def _scan(problem: ScanProblem) -> tuple[Tensor, Tensor, Tensor]:
    """S C + D x at every token, the final state, and the last state of each sequence of cu_seqlens."""
    shape = problem.shape
    by_group = (shape.groups, shape.heads // shape.groups)  # einsum's g and h
    sizes = (shape.batch, shape.heads, shape.headdim, shape.dstate)
    zero = problem.x.new_zeros(sizes, dtype=torch.float32)
    state = (zero if problem.initial_states is None else zero + problem.initial_states).unflatten(1, by_group)
    rate = problem.A.float().unflatten(0, by_group)
    skip = None if problem.D is None else (problem.D[:, None] if problem.D.ndim == 1 else problem.D).float()
    edges, restarts = problem.boundaries(), _restarts(problem)
    cuts = sorted({*range(0, shape.length, CHUNK), *_cuts(restarts), *edges, shape.length})
    spans, state_after, pieces = list(itertools.pairwise(cuts)), {}, []

    def with_skip(y: Tensor, x: Tensor) -> Tensor:
        return y if skip is None else y + x * skip

    # split(), not slices: its gradient is one concatenation instead of one whole tensor per chunk.
    tensors = (problem.x.unflatten(2, by_group), _steps(problem).unflatten(2, by_group), problem.B, problem.C)
    chunks = zip(
        *(tensor.split([stop - start for start, stop in spans] or [0], dim=1) for tensor in tensors), strict=True
    )
    for (start, stop), (x, step, B, C) in zip(spans, chunks, strict=False):
        if restarts is not None:
            state = torch.where(restarts[:, start, None, None, None, None], 0, state)
        # Each is widened once. Autograd would round the gradient of each cast, and one may overflow where the sum fits.
        x, B, C = x.float(), B.float(), C.float()
        stepped = x * step[..., None]
        # Column 0 stands for the incoming state: it sits before the first token, at g = 0.
        log_decay = (step * rate).movedim(1, -1)[..., None]
        left = log_decay.expand(*log_decay.shape[:-1], stop - start + 1).tril().cumsum(-2).exp().tril(1)
        of_state, of_token = left[..., 0], left[..., 1:]

        mixing = of_token * torch.einsum("btgn,bsgn->bgts", C, B)[:, :, None]
        carried = torch.einsum("bghpn,btgn->btghp", state, C) * of_state.movedim(-1, 1)[..., None]
        y = carried + torch.einsum("bghts,bsghp->btghp", mixing, stepped)
        pieces.append(with_skip(y.flatten(2, 3), x.flatten(2, 3)))
        added = torch.einsum("bsghp,bsgn->bghpn", stepped * of_token[..., -1, :].movedim(-1, 1)[..., None], B)
        state = state * of_state[..., -1, None, None] + added
        if stop in edges:
            state_after[stop] = state.flatten(1, 2)

    out = torch.cat(pieces, dim=1) if pieces else with_skip(problem.x.float().clone(), problem.x.float())
    last = [state_after[end] if end > begin else zero for begin, end in itertools.pairwise(edges)]
    return out, state.flatten(1, 2).contiguous(), torch.cat([zero[:0], *last])


def _steps(problem: ScanProblem) -> Tensor:
    step = problem.dt.float()
    if problem.dt_bias is not None:
        step = step + problem.dt_bias.float()
    if problem.dt_softplus:
        step = softplus(step)
    low, high = map(float, problem.dt_limit)
    # Not clamp(), which in PyTorch 2.16 gives a step of exactly 0 no gradient.
    return step.masked_fill(step < low, low).masked_fill(step > high, high)


def _restarts(problem: ScanProblem) -> Tensor | None:
    """(batch, length): where the state restarts. The initial state belongs to sequence 0."""
    return None if problem.seq_idx is None else pad(problem.seq_idx, (1, 0)).diff(dim=1) != 0


def _cuts(restarts: Tensor | None) -> Iterable[int]:
    """Return the tokens at which any row restarts. Where the host cannot read them, every token is a chunk."""
    if restarts is None:
        return ()
    if restarts.is_meta or transform_obstacle() or (restarts.is_cuda and torch.cuda.is_current_stream_capturing()):
        return range(restarts.shape[1])
    return restarts.any(0).nonzero()[:, 0].tolist()


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()
