"""Operators and kernels as another project would have them."""

import time

import torch

import mambatile
from mambatile_suites.testing import define_operator, prepared_by, tunable


def tally(x, labels, totals, scale=1.0):
    """It has an integer argument, two results of which one is integer, and an argument that it changes."""
    counts = torch.bincount(labels, minlength=len(totals))
    totals += torch.zeros_like(totals).index_add(0, labels, x.to(totals.dtype))
    return x * scale / counts[labels, None], counts


def tally_inputs(case, dtype):
    given = {"x": torch.randn(case.rows, case.width, dtype=dtype), "labels": torch.randint(case.bins, (case.rows,))}
    return given | {"totals": torch.randn(case.bins, case.width)} | ({"scale": 3.0} if "scaled" in case.options else {})


TALLY = define_operator(
    "tally",
    reference=tally,
    inputs=tally_inputs,
    sizes={"rows": range(1, 140), "width": range(1, 70), "bins": [1, 3, 8]},
    options=["scaled"],
    writes=["totals"],
    differentiable=["x"],
)


def sound(x, labels, totals, scale=1.0):
    y, counts = tally(x.float(), labels, totals, scale)
    return y.to(x.dtype), counts.int()


def forgets_the_scale(x, labels, totals, scale=1.0):
    return sound(x, labels, totals)


def forgets_to_write(x, labels, totals, scale=1.0):
    return sound(x, labels, totals.clone(), scale)


def leaves_empty_bins_unwritten(x, labels, totals, scale=1.0):
    y, counts = sound(x, labels, totals, scale)
    return y, torch.where(counts > 0, counts, torch.empty_like(counts))


def ignores_strides(x, labels, totals, scale=1.0):
    return sound(x.as_strided(x.shape, (x.shape[1], 1)), labels, totals, scale)


def ends_at_128_rows(x, labels, totals, scale=1.0):
    y, counts = sound(x, labels, totals, scale)
    return y * (torch.arange(len(y)) < 128)[:, None], counts


def passes_through_bfloat16(x, labels, totals, scale=1.0):
    y, counts = sound(x, labels, totals, scale)
    return y.bfloat16().to(y.dtype), counts


def returns_one_result(x, labels, totals, scale=1.0):
    return sound(x, labels, totals, scale)[0]


def has_half_the_gradient(x, labels, totals, scale=1.0):
    return sound(x / 2 + (x - x / 2).detach(), labels, totals, scale)


def _slowly(x, labels, totals, scale=1.0):
    time.sleep(0.02)
    return {"wide": x.float() * scale, "labels": labels, "totals": totals, "x": x}


@prepared_by(_slowly)
def prepared(wide, labels, totals, x):
    counts = sound(x, labels, totals)[1]
    return (wide / counts[labels, None]).to(x.dtype), counts


@tunable(pause=[0.0, 0.01], factor=[1, 2])
def tuned(x, labels, totals, scale=1.0, pause=0.005, factor=1):
    time.sleep(pause * (factor == 1))
    return sound(x, labels, totals, scale * factor)


def my_norm(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    with mambatile.backend("torch"):
        return mambatile.rmsnorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate)


def only_the_weight_learns(x, weight, bias, z=None, **others):
    return my_norm(
        x.detach(), weight, bias if bias is None else bias.detach(), z if z is None else z.detach(), **others
    )


def my_step(state, x, dt, A, B, C, **others):
    with mambatile.backend("torch"):
        return mambatile.selective_state_update(state, x, dt, A, B, C, **others)


def my_scan(x, dt, A, B, C, chunk_size, **others):
    with mambatile.backend("torch"):
        return mambatile.mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, **others)


def wants_a_gpu(**inputs):
    return torch.cuda.current_device()
