"""What a run holds, as plain values. `runfile` maps these to and from pytest-benchmark's JSON."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

# What the reader accepts. NaN is outside every range.
Amount = Annotated[float, Meta(ge=0, lt=1e30)]  # a time, a size, a ratio or an error
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=1e-12, le=1e6)]
Samples = Annotated[list[Seconds], Meta(min_length=1)]
CHECK, COMPILE = "check", "compile"  # the steps that judge the code


@dataclass(frozen=True)
class Device:
    kind: Literal["cuda", "cpu"]
    name: str  # "NVIDIA H100 80GB HBM3", or "CPU"
    capability: str | None = None  # "9.0"
    memory_bytes: Count | None = None
    max_sm_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    power_limit_watts: Amount | None = None


@dataclass(frozen=True)
class Component:
    """One part of the software stack, beside the version that NVIDIA disclosed."""

    name: str
    disclosed: str | None  # None: NVIDIA did not say
    actual: str | None  # None: absent here
    matches: bool | None  # None: nothing to match


@dataclass(frozen=True)
class Stack:
    name: str  # a lock's name, or one made from the versions; safe as a folder name
    components: list[Component]
    packages: dict[str, str]  # every installed distribution


@dataclass(frozen=True)
class Commit:
    id: str | None  # None outside a git checkout
    dirty: bool = False
    patch: str | None = None  # a digest of the uncommitted changes


@dataclass(frozen=True)
class Calibration:
    """Fixed work that no change to the code can move. Seconds are samples."""

    copy_bytes: Count  # read plus written
    copy_seconds: Samples
    matmul_flops: int
    matmul_seconds: Samples
    host_seconds: list[Seconds] = field(default_factory=list)  # of fixed Python and PyTorch calls


@dataclass(frozen=True)
class Usage:
    """What one compiled kernel takes, as the driver reports it."""

    registers: int  # per thread
    spill_bytes: int  # a thread's local memory
    shared_bytes: int  # per block


@dataclass(frozen=True)
class Confirmation:
    """How a suspect fared when it interleaved with the baseline's commit on one card."""

    commit: str
    threshold: Amount
    outcome: Literal["faster", "same", "slower", "inconclusive"]
    ratio: Amount  # new over old, and its 95% interval
    low: Amount
    high: Amount
    passed: bool  # on everything that is gated


@dataclass(frozen=True)
class Best:
    """The least that the accepted runs of a measurement have taken, since a slower one was last allowed."""

    seconds: Seconds  # a median
    peak_bytes: Count | None
    error: Amount | None


@dataclass(frozen=True)
class Details:
    """All that is known of one measurement besides its samples: a benchmark's `extra_info`."""

    timer: Literal["graph", "events", "wall"]  # graph replay, plain CUDA events, or the CPU's clock
    how: str  # what really ran: "cuTile three-kernel", "PyTorch chunked", "Triton"
    family: str  # cases that differ in length alone share a family, and a curve in the report
    length: Count
    floor_bytes: Count  # each input and output moved once
    error: Amount | None  # relative L2 error of the output against the scan; None if not finite
    fault: str | None  # where and how the output broke the error bounds; None if it kept them
    eager_seconds: list[Amount]  # the host's time per call, without synchronising
    peak_bytes: Count | None  # None on a CPU
    configuration: dict[str, Any] | None = None  # what to replay; None for an implementation without one
    configuration_source: str | None = None  # "built-in policy", "tuning record", "baseline", ...
    rounds: Annotated[int, Meta(ge=1)] = 1  # the samples are this many equal runs, interleaved with the peers'
    sm_clock_mhz: list[Count] = field(default_factory=list)  # one reading per round, where NVML answers
    power_capped: bool = False  # NVML named the power cap as a reason for the clock
    other_processes: int = 0  # the most that NVML saw on this GPU besides ours; 1 if it stayed busy while we idled
    kernel_seconds: dict[str, Amount] = field(default_factory=dict)  # by kernel name, where the profiler answers
    attempt: int = 1  # 2 once a suspect has been measured again
    kernel_usage: dict[str, Usage] = field(default_factory=dict)  # by kernel name, for a call that can be captured
    rest: Amount = 0.0  # the GPU's idle time between bursts of samples, as a multiple of its busy time
    rematch: Confirmation | None = None  # format 1's name for it
    loop_seconds: Amount | None = None  # per eager call, in a loop that ends by waiting for the GPU
    throttled: list[str] = field(default_factory=list)  # NVML's reasons for a low clock, other than the power cap
    best: Best | None = None  # in a baseline that replaced another
    kept_bytes: Count | None = None  # what a forward pass leaves for its backward pass, besides its inputs and results


@dataclass(frozen=True)
class Measurement:
    impl: str
    case: str
    seconds: Samples
    details: Details


@dataclass(frozen=True)
class Skip:
    """A planned measurement that was not made."""

    impl: str
    case: str
    # unavailable: not installed or not tuned. interpreted: its kernels need a GPU to be timed, and there is none.
    kind: Literal["unsupported", "unavailable", "interpreted", "out-of-memory", "error"]
    reason: str


@dataclass(frozen=True)
class Failure:
    case: str
    message: str  # may have several lines
    replay: str  # one command
    timed_out: bool = False  # which shows no wrong result: the machine may have been busy


@dataclass(frozen=True)
class Checked:
    """One implementation's result in the equivalence suite."""

    impl: str
    how: str  # as in Details, and "..., interpreted" where that is what happened
    passed: int  # cases
    unsupported: int
    compared_with_triton: int
    worst_element: Amount  # the largest share of the per-element bound that a passing case used
    worst_tensor: Amount  # likewise for the per-tensor bound
    failures: list[Failure]
    reached: dict[str, int] = field(default_factory=dict)  # by feature and property: how many cases had it
    verdict: str = ""  # in a word or two; without it, the counts tell
    unchecked: list[str] = field(default_factory=list)  # dtypes and options that it declared away, or always refused
    traits: dict[str, bool] = field(default_factory=dict)  # whether it has each, of those that a case tried


@dataclass(frozen=True)
class Stage:
    """The outcome of a part of `mambatile run` that is not a benchmark."""

    name: str  # "check", "compile"
    status: int  # an exit status
    summary: str  # one line
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what has no bearing on the status; for reports and --verbose


@dataclass(frozen=True)
class Acceptance:
    reason: str
    date: str  # ISO 8601


@dataclass(frozen=True)
class Shard:
    """Marks a run as one part of a grid."""

    index: int  # from 1
    count: int
    cases: list[str]  # of all shards together, in order
    narrowed: bool  # by --impl or --case, so that the whole answers for only a part of its baseline

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


@dataclass(frozen=True)
class Machine:
    """What a merged run keeps of each shard, so that a case is judged by the machine that measured it."""

    cases: list[str]
    calibration: Calibration | None


@dataclass(frozen=True)
class Header:
    """What we add to pytest-benchmark's JSON, under the key "mambatile" beside the format version."""

    grid: str
    planned: list[tuple[str, str]]  # (impl, case); one with neither a measurement nor a skip is missing
    gated: list[str]  # the implementations whose slowdown or wrong result fails the build
    device: Device
    stack: Stack
    commit: Commit
    calibration: Calibration | None = None
    skipped: list[Skip] = field(default_factory=list)
    checked: list[Checked] = field(default_factory=list)
    steps: list[Stage] = field(default_factory=list)
    accepted: Acceptance | None = None
    shard: Shard | None = None
    machines: list[Machine] = field(default_factory=list)  # by shard, in a merged run
    sources: str | None = None  # a digest of the implementations' code, in or outside git


@dataclass(frozen=True)
class Run:
    date: str  # ISO 8601
    header: Header
    measurements: list[Measurement]
