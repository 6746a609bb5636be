"""Instructions for CuTe DSL kernels, as inline PTX. Addresses are integers: Int32 in shared memory, Int64 in global."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f"}
WATCHDOG_NANOSECONDS = 2_000_000_000


def ptx(text: str, *operands: Any, results: tuple[Any, ...] = (), is_pure: bool = False) -> Any:
    """Emit `text`, in which $0, $1, ... are the results and then the operands. Return the one result, or a list."""
    values = [Int32(each) if isinstance(each, int) else cutlass.as_numeric(each) for each in operands]
    constraints = [f"={CONSTRAINTS[kind]}" for kind in results] + [CONSTRAINTS[type(each)] for each in values]
    types = [kind.mlir_type for kind in results]
    found = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [each.ir_value() for each in values],
        f"{{ {text} }}",
        ",".join(constraints + ["~{memory}"] * (not is_pure)),
        has_side_effects=not is_pure,
    )
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, found, [place])) for place, kind in enumerate(results)]
    return results[0](found) if results else None


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    return cutlass.as_numeric(cutlass.select_(condition, then, otherwise))


def fma_if(condition: Any, one: Float32, other: Float32, total: Float32) -> Float32:
    """Return total + one * other, or else total, in one instruction."""
    text = ".reg .pred p; .reg .f32 s; setp.ne.s32 p, $1, 0; mov.f32 s, $4; @p fma.rn.f32 s, $2, $3, s; mov.f32 $0, s;"
    return ptx(text, Int32(condition), one, other, total, results=(Float32,))


def pinned(value: Any) -> Any:
    """Keep LLVM from finding this value, or what follows from it, in another place. That would take registers."""
    return ptx("mov.b32 $0, $1;", value, results=(type(value),))


def held(value: Int32) -> Int32:
    """For a whole warp. Keep a value in a register, which ptxas might work out again in every lap of a loop."""
    return ptx("shfl.sync.bfly.b32 $0, $1, 0, 31, -1;", value, results=(Int32,))


def bit_of(bits: Int32, index: int) -> Int32:
    """Return a value that is zero unless this bit is set."""
    return ptx(f"and.b32 $0, $1, {1 << index};", bits, results=(Int32,), is_pure=True)


def permuted(one: Any, other: Any, places: int, kind: Any) -> Any:
    """Return four of two words' eight bytes. Each hexadecimal digit of `places` names one, and `other` has 4 to 7."""
    return ptx(f"prmt.b32 $0, $1, $2, {places};", one, other, results=(kind,), is_pure=True)


def exp2(value: Float32) -> Float32:
    return ptx("ex2.approx.ftz.f32 $0, $1;", value, results=(Float32,), is_pure=True)


def reciprocal(value: Float32) -> Float32:
    return ptx("rcp.approx.ftz.f32 $0, $1;", value, results=(Float32,), is_pure=True)


def load_shared(address: Int32, kind: Any, count: int = 1) -> Any:
    vector, places = _vector(count, 0)
    return ptx(f"ld.shared{vector}.b32 {places}, [${count}];", address, results=(kind,) * count)


def load_global(address: Int64, kind: Any, count: int = 1) -> Any:
    vector, places = _vector(count, 0)
    return ptx(f"ld.global{vector}.b32 {places}, [${count}];", address, results=(kind,) * count)


def store_shared(address: Int32, *values: Any) -> None:
    vector, places = _vector(len(values), 1)
    ptx(f"st.shared{vector}.b32 [$0], {places};", address, *values)


def store_if(condition: Any, address: Int32 | Int64, *values: Any) -> None:
    (vector, places), space = _vector(len(values), 2), "global" if isinstance(address, Int64) else "shared"
    text = f".reg .pred p; setp.ne.s32 p, $1, 0; @p st.{space}{vector}.b32 [$0], {places};"
    ptx(text, address, Int32(condition), *values)


def _vector(count: int, first: int) -> tuple[str, str]:
    places = ", ".join(f"${first + place}" for place in range(count))
    return (f".v{count}", f"{{{places}}}") if count > 1 else ("", places)


def load_bytes(target: Int32, source: Int64, size: int, barrier: Int32) -> None:
    """Start a bulk copy into shared memory, once for the whole warp."""
    copy = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {size}, [$2];"
    ptx(f".reg .pred p; elect.sync _|p, -1; @p {copy}", target, source, barrier)


def prefetch(address: Int64) -> None:
    ptx("prefetch.global.L2 [$0];", address)


def arrive(barrier: Int32) -> None:
    """Arrive once for the whole warp."""
    ptx(".reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def wait(barrier: Int32, parity: Int32, watchdog: bool) -> None:
    ptx(_until("mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;", watchdog), barrier, parity)


def signal(flag: Int64) -> None:
    """Add one for the whole warp, after all that it has read and written."""
    text = "fence.acq_rel.gpu; bar.warp.sync -1; elect.sync _|p, -1; @p red.release.gpu.global.add.s32 [$0], 1;"
    ptx(f".reg .pred p; {text}", flag)


def wait_for_signals(flag: Int64, count: Int32, watchdog: bool) -> None:
    """For a whole warp. Without the reduction, ptxas may take all that follows for divergent."""
    test = "ld.acquire.gpu.global.s32 v, [$0]; redux.sync.min.s32 v, v, -1; setp.ge.s32 p, v, $1;"
    ptx(_until(test, watchdog), flag, count)


def _until(test: str, watchdog: bool) -> str:
    """Return a loop that ends when `test` sets p. A watchdog traps after two seconds, even of being preempted."""
    if not watchdog:
        return f".reg .pred p; .reg .s32 v; AGAIN: {test} @!p bra AGAIN;"
    return (
        f".reg .pred p; .reg .s32 v; .reg .u32 start, now; {test} @p bra DONE; mov.u32 start, %globaltimer_lo; "
        f"AGAIN: {test} @p bra DONE; mov.u32 now, %globaltimer_lo; sub.u32 now, now, start; "
        f"setp.lt.u32 p, now, {WATCHDOG_NANOSECONDS}; @p bra AGAIN; trap; DONE:"
    )
