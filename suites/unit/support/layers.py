"""What the tests of whole layers and models share."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.nn.functional import silu

from mambatile.integrations.patching import OURS, Operators
from mambatile.runtime.launch import stand_in_for, standing_in
from mambatile_reference.norm import norm
from mambatile_reference.scan import scan
from mambatile_suites.core.bounds import ELEMENT_FACTOR, precision_of

# Of the largest element. The scan's kernels multiply float32 as tf32, and get their element bound for two layers.
TF32 = 2 * ELEMENT_FACTOR * precision_of(torch.float32, tf32=True).eps
TOLERANCE = {"torch": 2e-5, "interpreter": TF32, "gpu": TF32}


def assert_near(actual, expected, tolerance):
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=atol)


def counting(calls):
    def counted(name, function):
        return lambda *args, **kwargs: calls.update([name]) or function(*args, **kwargs)

    return Operators(*map(counted, OURS._fields[:-1], OURS))


@contextmanager
def counted_launches():
    """Inside `interpret()`: yields how often each kernel has run, by name."""
    from mambatile.runtime.cutile_internals import kernel_function

    counts, interpreter = Counter(), stand_in_for(torch.device("cpu"))

    def run(launch):
        interpreter.run(launch)
        counts[kernel_function(launch.kernel).__name__] += 1

    with standing_in(replace(interpreter, run=run)):
        yield counts


def exact_convolution(x, weight, bias, seq_idx, activation):
    """In float64, each sequence on its own. x is (batch, length, channels)."""
    channels, width = weight.shape
    owners, rows = torch.zeros(x.shape[:2]) if seq_idx is None else seq_idx, []
    for row, owner in zip(x.double(), owners, strict=True):
        pieces = row.split(owner.unique_consecutive(return_counts=True)[1].tolist())
        kernel = weight.double()[:, None]
        done = [torch.conv1d(each.T, kernel, padding=width - 1, groups=channels).T[: len(each)] for each in pieces]
        rows.append((torch.cat(done) + (0 if bias is None else bias)) * (owner.to(x.device) >= 0)[:, None])
    return silu(torch.stack(rows)) if activation else torch.stack(rows)


def exact_mixer(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, **options):
    """The output and the final states of `mamba_split_conv1d_scan_combined`, in float64."""
    given, rest = options.get, zxbcdt.double()
    heads, groups = len(A), given("ngroups", 1)
    dim = heads * (given("headdim") or D.shape[1])
    rest, dt = rest[..., :-heads], rest[..., -heads:]
    rest, xBC = rest[..., : -len(conv1d_weight)], rest[..., -len(conv1d_weight) :]
    (z0, x0), z = rest[..., :-dim].tensor_split(2, -1), rest[..., -dim:]
    xBC = exact_convolution(xBC, conv1d_weight, conv1d_bias, given("seq_idx"), given("activation", "silu"))
    B, C = xBC[..., dim:].unflatten(-1, (2, groups, -1)).unbind(2)
    known = {name: options[name] for name in ("initial_states", "seq_idx", "dt_limit") if name in options}
    y, states = scan(
        xBC[..., :dim].unflatten(-1, (heads, -1)), dt, A, B, C, D=D, dt_bias=dt_bias, dt_softplus=True, **known
    )
    if (weight := given("rmsnorm_weight")) is None:
        y = y.flatten(2) * silu(z)
    else:
        y = norm(
            y.flatten(2), weight, None, z, given("rmsnorm_eps", 1e-6), dim // groups, given("norm_before_gate", True)
        )
    y = torch.cat([silu(z0) * x0, y], -1)
    if (weight := given("outproj_weight")) is not None:
        y = y @ weight.double().T + (0 if given("outproj_bias") is None else given("outproj_bias"))
    return y, states
