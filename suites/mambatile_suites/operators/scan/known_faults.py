"""The peers' known faults: expected failures of that version, and of nothing else. docs/reference.md describes each."""

import math
from functools import partial

from mambatile_reference.peers import MAMBA_SSM, TILEGYM
from mambatile_suites.core.implementation import KnownFault
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.grad_case import GradCase
from mambatile_suites.operators.scan.inputs import cuts_of, shape_of


def _overflows(case: Case) -> bool:
    return case.dtype == "fp16" and not case.options.isdisjoint(case.KINDS["overflow"])


def _starts_from_a_state_and_ends_early(case: Case) -> bool:
    return case.options >= {"init", "packed"} and 0 < [*cuts_of(case), case.length][0] <= max(case.chunk_size, 128)


def _differentiates_with_a_strided_D(case: Case) -> bool:
    kinds = ({"D", "Dp"}, {"strided", "permuted", "expanded"})
    return isinstance(case, GradCase) and all(case.options & each for each in kinds)


def _differentiates_a_wide_head(case: Case) -> bool:
    """Past 512 bytes a head, its smallest tiles take 128 KiB of shared memory or more, which not every GPU has."""
    return isinstance(case, GradCase) and case.headdim * shape_of(case).dtype.itemsize > 512


def _row_passes_31_bits(case: Case) -> bool:
    return "wide" in case.options or case.length * case.heads * case.headdim >= 2**31


_mamba = partial(KnownFault, MAMBA_SSM.name, "2.3.2.post1")
_tilegym = partial(KnownFault, TILEGYM.name, "1.5.1", needs_gpu=True)
NOT_FINITE = r": -?(inf|nan), not"
START = r"^(On a second call.*\n)?"  # a fault that depends on the values may show only on the second set
KNOWN = [
    _mamba("float16 intermediates overflow", "b1-l2-h1-p1-n16-fp16-none-big", _overflows, NOT_FINITE),
    _mamba(
        "a sequence's state lacks the initial state",
        "b1-l1-h1-p1-n1-fp32-slow-init-packed-varlen-seqs1",
        _starts_from_a_state_and_ends_early,
        rf"{START}The sequences' state (is wrong .* within sequence 0,|has a relative)",
    ),
    _mamba(
        "offsets overflow 32 bits",
        "b1-l1024-h4-p16-n16-bf16-wide",
        lambda case: _row_passes_31_bits(case) or case.batch * case.length * case.heads * case.headdim > 2**31,
        "illegal memory access|The output is (wrong|not finite)",  # whether the address is mapped is luck
        needs_gpu=True,
    ),
    _mamba(
        "batch times chunks cannot pass 65535",
        "b65536-l16-h4-p16-n16-c16-bf16",
        lambda case: case.batch * math.ceil(case.length / case.chunk_size) > 65535,
        "invalid argument",
        needs_gpu=True,
    ),
    _mamba(
        "an int64 seq_idx does not compile",
        "b3-l2-h32-g8-p14-n39-fp32-extreme-packed-int64-at0.1.2-s266",
        lambda case: "int64" in case.options,
        "CompilationError",
        needs_gpu=True,
    ),
    _mamba(
        "the backward pass refuses a strided D",
        "grad-b1-l1-h2-p1-n1-fp32-slow-D-z-strided",
        _differentiates_with_a_strided_D,
        r"AssertionError at ssd_(chunk_scan|combined)\.py",
    ),
    _mamba(
        "the backward pass of a wide head does not fit in shared memory",
        "grad-b1-l1-h1-p264-n4-fp32-slow-s3",
        _differentiates_a_wide_head,
        "OutOfResources .* shared memory",
        needs_gpu=True,
    ),
    _tilegym("float16 intermediates overflow", "b1-l32-h4-p16-n16-c16-fp16-none-big-s1", _overflows, NOT_FINITE),
    _tilegym(
        "d * x underflows in float16",
        "b1-l16-h4-p16-n16-c16-fp16-none-big",
        lambda case: case.dtype == "fp16" and "big" in case.options and case.seed % 2 == 0,
        "The output (is wrong|has a relative)",
    ),
    _tilegym(
        "a batch row cannot span 2^31 elements",
        "b1-l1024-h4-p16-n16-bf16-wide",
        _row_passes_31_bits,
        "stride is too big",
    ),
    _tilegym(
        "batch times heads cannot pass 65535",
        "b16384-l16-h4-p16-n16-c16-bf16",
        lambda case: case.batch * case.heads > 65535,
        r"Grid\[2\] is too big",
    ),
    _tilegym(
        "the gradient of dt is NaN where dt is 0",
        "grad-b1-l16-h4-g4-p16-n16-c16-bf16-slow-idle",
        lambda case: isinstance(case, GradCase) and (case.decay != "published" or "idle" in case.options),
        rf"{START}The gradient of dt is wrong.*\n.*{NOT_FINITE}.*$",
    ),
]
