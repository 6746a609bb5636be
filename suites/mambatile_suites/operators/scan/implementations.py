"""Who computes the scan: our backends, mamba_ssm and TileGym."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import mambatile
from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning.space import Space
from mambatile_reference.peers import MAMBA_SSM, TILEGYM, mamba, tilegym
from mambatile_suites.core.case import cases_of
from mambatile_suites.core.implementation import (
    BACKENDS,
    CUTE,
    CUTILE,
    EITHER,
    FUSED,
    OURS,
    THREE_KERNEL,
    TORCH,
    Autotuner,
    Configurations,
    Function,
    Implementation,
    Language,
    Role,
    of_ours,
    on_backend,
)
from mambatile_suites.core.recording import has_fused_backward, runs_on_cute
from mambatile_suites.core.supports import Supports, supports
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.inputs import shape_of
from mambatile_suites.operators.scan.known_faults import KNOWN

FUNCTION = mambatile.mamba_chunk_scan_combined
CUTE_SIZES: dict[str, Any] = {"dtypes": ["bf16", "fp16"], "headdim": range(8, 129, 8), "dstate": range(8, 257, 8)}
CUTE_SUPPORTS = supports(without=["varlen", "mixB", "mixC", "mixz"], **CUTE_SIZES)
# Each configuration of the Hopper kernel, in segments or in a relay, and in waves, and then chains.
# Three heads cannot be paired.
CUTE_CASES = cases_of(
    Case,
    *(
        f"{sizes}-n{dstate}-{dtype}-slow-{options}"
        for dstate in (64, 128, 256)
        for dtype, shapes in (("bf16", ("b1-l1400-h3", "b3-l900-h76")), ("fp16", ("b1-l1400-h3",)))
        for sizes in shapes
        for options in ("D-init", "Dp-z-bias-softplus-init-packed-sliced")
    ),
    *(f"b1-l4100-h3-n{dstate}-{dtype}-slow-D-init" for dstate in (64, 128, 256) for dtype in ("bf16", "fp16")),
    "b1-l20000-h68-p16-n128-bf16-slow-D-init",
    "b5-l900-h33-g11-n64-bf16-slow-D-init-graph",
    "b5-l900-h33-g11-n128-fp16-slow-D-init-packed-stream",
    "b40-l70-h20-p80-n64-bf16-slow-D-init",
)
# Both configurations of the backward kernel, with a group in one run and in several, and more items than blocks.
CUTE_GRADIENT_CASES = cases_of(
    GradCase,
    "grad-b1-l384-h2-n128-bf16-slow-D-init-s1",
    "grad-b2-l700-h26-g2-p80-n48-bf16-slow-D-z-bias-softplus-limit-init-packed-sliced",
    "grad-b3-l1100-h10-g5-n128-bf16-slow-D-bias-softplus-init-packed-graph",
    "grad-b5-l3400-h3-n64-bf16-slow-D-init",
)
TILEGYM_SUPPORTS = supports(
    options=["D", "initial_states"],
    without=["mixed_dtypes"],
    heads=range(4, 2**16, 4),
    headdim=[16, 32, 64, 128, 192, 256],
    dstate=range(16, 2**16, 16),
    chunk_size=[16, 32, 64, 128, 256],
    whole_chunks=True,
)
TILEGYM_GRADIENT_SUPPORTS = replace(
    TILEGYM_SUPPORTS,
    sizes={**TILEGYM_SUPPORTS.sizes, "headdim": [16, 32, 64, 128, 256], "dstate": [2**n for n in range(4, 16)]},
    deterministic=False,
)


def implementations(gradients: bool) -> list[Implementation]:
    """Both peers add up their gradients with atomic operations, in any order."""

    def on_cutile(name: str, label: str, **more: Any) -> Implementation:
        more |= {"load_space": partial(_our_space, "cutile" if name == OURS else BACKENDS[name], gradients)}
        return of_ours(name, FUNCTION, label, **more)

    def of_forward(**fields: Any) -> dict[str, Any]:
        """Our cuTile backends share one backward pass."""
        return {} if gradients else fields

    def peer(name: str, label: str, ready: Any, language: Language, **more: Any) -> Implementation:
        known = [fault for fault in KNOWN if fault.peer == name]
        return Implementation(name, label, ready, Role.PEER, language, known_faults=known, **more)

    return [
        on_cutile(
            OURS,
            "cuTile",
            hopper_label=EITHER,
            around_space=_on_the_fastest if gradients else None,
            outside_space=has_fused_backward if gradients else runs_on_cute,
            **of_forward(configurations=Configurations(_choices, _fixed)),
        ),
        of_ours(
            CUTE,
            FUNCTION,
            "CuTe DSL",
            supports=CUTE_SUPPORTS,
            repeats_ours=runs_on_cute,
            cases=CUTE_GRADIENT_CASES if gradients else CUTE_CASES,
        ),
        on_cutile(
            CUTILE,
            "cuTile",
            repeats_ours=(lambda *call: not has_fused_backward(*call)) if gradients else None,
            **of_forward(configurations=Configurations(_choices, _fixed)),
        ),
        on_cutile(THREE_KERNEL, "cuTile three-kernel", **of_forward(repeats_ours=partial(_runs_on_cutile, True))),
        on_cutile(FUSED, "cuTile fused", **of_forward(repeats_ours=partial(_runs_on_cutile, False))),
        of_ours(TORCH, FUNCTION, "PyTorch chunked", tf32=False),
        peer(
            MAMBA_SSM.name,
            "Triton",
            mamba.untuned,
            Language.TRITON,
            supports=Supports(deterministic=not gradients),
            load_space=mamba.MambaGradientSpace if gradients else mamba.MambaSpace,
            autotuner=Autotuner(mamba.forward, mamba.last_configuration),
        ),
        peer(
            TILEGYM.name,
            "cuTile, NVIDIA's",
            _tilegym_untuned,
            Language.CUTILE,
            needs_gpu=True,
            supports=TILEGYM_GRADIENT_SUPPORTS if gradients else TILEGYM_SUPPORTS,
            load_space=tilegym.TileGymGradientSpace if gradients else tilegym.TileGymSpace,
        ),
    ]


# These import our kernels only when they are called: cuTile has no wheel for some platforms.
def _our_space(backend: str, gradients: bool) -> Space:
    from mambatile.ssd.tuning.spaces import BACKWARD_SPACES, SPACES

    return (BACKWARD_SPACES if gradients else SPACES)[backend]


def _choices(case: Case, gpu: Gpu) -> list[Any]:
    from mambatile.ssd import policy

    return policy.choices(shape_of(case), gpu)


def _fixed(config: Any) -> AbstractContextManager[None]:
    from mambatile.ssd.space import fixed

    return fixed(config)


def _runs_on_cutile(in_three_kernels: bool, case: Case, gpu: Gpu) -> bool:
    from mambatile.ssd import policy, three_kernel

    config = policy.built_in("cutile", shape_of(case), gpu)
    return isinstance(config, three_kernel.Config) == in_three_kernels and not runs_on_cute(case, gpu)


def _on_the_fastest(*arguments: Any, **keywords: Any) -> Any:
    """A configuration of the backward pass leaves the forward pass to `auto`."""
    with on_backend("auto"):
        return FUNCTION(*arguments, **keywords)


@contextmanager
def _tilegym_untuned() -> Iterator[Function]:
    with tilegym.untuned():
        yield tilegym.forward
