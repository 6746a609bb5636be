"""The layer and its gradients, as the suites see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mambatile import mamba_split_conv1d_scan_combined
from mambatile.runtime.tuning.choice import policies_only
from mambatile_reference.peers import CAUSAL_CONV1D, MAMBA_SSM, mamba, mamba_serving
from mambatile_suites.core.coverage import Coverage
from mambatile_suites.core.implementation import (
    CUTILE,
    EITHER,
    OURS,
    TORCH,
    Autotuner,
    Function,
    Implementation,
    Language,
    Role,
    of_ours,
    on_backend,
)
from mambatile_suites.core.isolation import ISOLATION, by_seq_idx, first_of
from mambatile_suites.core.operator import Operator, Tuning
from mambatile_suites.core.supports import supports
from mambatile_suites.operators.layer import case as cases
from mambatile_suites.operators.layer import expectation
from mambatile_suites.operators.layer.case import MIXES, NORMS, PROJECTIONS, LayerCase, LayerGradCase

GRID = [f"b4-l4096-{heads}-n128-bf16-norm{words}" for heads in ("h80", "h128-g8") for words in ("", "-packed")]


@contextmanager
def _on_policies(backend: str) -> Iterator[Function]:
    """The layer has no tuning space of its own, so a benchmark could not say which of the scan's records it ran."""
    with on_backend(backend), policies_only():
        yield mamba_split_conv1d_scan_combined


@contextmanager
def _mamba_ssm_untuned() -> Iterator[Function]:
    with mamba.untuned():
        yield mamba_serving.layer


def _implementations(gradients: bool) -> list[Implementation]:
    """mamba_ssm is tuned by its scan's records. causal-conv1d takes only rows of a multiple of 8 channels."""
    declared = supports(
        without=["mixed_dtypes", "views", "state_dtype", "linear"],
        where=lambda case: case.length > 1,
        deterministic=not gradients,
        **dict.fromkeys(("heads", "headdim", "dstate"), range(8, 2**16, 8)),  # type: ignore[arg-type]
    )
    return [
        Implementation(OURS, "cuTile", partial(_on_policies, "auto"), language=Language.CUTILE, hopper_label=EITHER),
        Implementation(CUTILE, "cuTile", partial(_on_policies, "cutile"), language=Language.CUTILE),
        of_ours(TORCH, mamba_split_conv1d_scan_combined, "PyTorch", tf32=False),
        Implementation(
            MAMBA_SSM.name,
            "Triton, with causal-conv1d",
            _mamba_ssm_untuned,
            Role.PEER,
            Language.TRITON,
            needs_gpu=True,
            companion=CAUSAL_CONV1D,
            supports=declared,
            load_space=mamba.MambaGradientSpace if gradients else mamba.MambaSpace,
            around_space=mamba_serving.layer,
            autotuner=Autotuner(mamba_serving.layer, mamba.last_configuration),
        ),
    ]


def _particulars(kind: type[LayerCase]) -> dict[str, Any]:
    """Return the fields that each mode has its own cases for."""

    def named(*names: str) -> list[LayerCase]:
        return [kind.parse(f"{kind.PREFIX}-{name}") for name in names]

    smoke = [f"b1-l{length}-h4-n64-fp32-norm" for length in (128, 512)]
    grids = {kind.PREFIX: GRID, f"{kind.PREFIX}-smoke": smoke}
    return {
        "case": kind,
        "drawn": partial(cases.drawn, kind),
        "fixed": named(
            "b2-l70-h2-n128-bf16-norm-proj",
            "b1-l140-h4-g2-p16-n16-fp16-normlast-projbias-mlp-Dp-packed-final-limit-s1",
            "b2-l21-h3-p10-n7-w3-fp32-nobias-linear-padded-init-state16-strided-misaligned",
        ),
        "coverage": Coverage(
            kind=kind,
            shapes=("h2-n128", "h4-g2-p16-n16"),
            factors=(
                ("b1-l16", "b2-l11-packed"),
                ("", *NORMS),
                ("", *PROJECTIONS),
                ("", "init-final"),
                ("", "mlp"),
            ),
            base="b1-l9-norm-projbias-packed-init",
            extras=(*MIXES, "nobias-linear-limit", "nohead-state16-bigeps", "Dp-cropped", "strided-misaligned"),
            edges=("b1-l1-h2-p8-n8-fp32-norm-init-final",),
        ),
        "large": named("b2-l4099-h32-g2-n128-bf16-norm-proj-packed"),
        "grids": {name: [case.name for case in named(*each)] for name, each in grids.items()},
        "default_grids": tuple(grids),
    }


OPERATOR = Operator(
    function=mamba_split_conv1d_scan_combined,
    make_inputs=cases.make_inputs,
    expect=expectation.expect,
    activations=("zxbcdt", "dout"),
    implementations=_implementations(gradients=False),
    tuning=Tuning(lambda case: case.scan_shape, lambda case, shape: case.but(batch=shape.batch, length=shape.length)),
    features={"several groups": lambda case: case.groups > 1},
    traits={ISOLATION: by_seq_idx({"zxbcdt": 1}, lambda result: [first_of(result)], 1)},
    **_particulars(LayerCase),
).with_gradients(
    expectation.HARNESS,
    make_inputs=cases.make_grad_inputs,
    expect=expectation.expect_gradients,
    implementations=_implementations(gradients=True),
    traits={ISOLATION: by_seq_idx({"zxbcdt": 1, "dout": 1}, lambda found: found[:1], 1)},
    **_particulars(LayerGradCase),
)
