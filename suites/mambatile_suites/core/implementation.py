"""`Implementation`: who computes an operator, and what the suites must know of it."""

import enum
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

import mambatile
from mambatile.runtime import toolchain
from mambatile.runtime.backends import cute_obstacle
from mambatile.runtime.launch import Gpu, gpu_of
from mambatile.runtime.tuning.space import Configuration, Space
from mambatile_reference.peers import MAMBA_SSM, PEERS, Peer, mamba
from mambatile_suites.core import interpreters
from mambatile_suites.core.markers import CANDIDATES, Prepared
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.supports import Supports, declared_by

Function = Callable[..., Any]
OURS, TORCH = "mambatile", "mambatile-torch"
CUTE, CUTILE, THREE_KERNEL, FUSED = (f"{OURS}-{name}" for name in ("cute", "cutile", "three-kernel", "fused"))
BACKENDS = {
    OURS: "auto",
    **{name: name.removeprefix(f"{OURS}-") for name in (CUTE, CUTILE, THREE_KERNEL, FUSED, TORCH)},
}
EITHER = "CuTe DSL or cuTile"


class UnavailableError(CannotJudgeError):
    """A known implementation that cannot run here. The message has the way out."""


class Role(enum.Enum):
    SUBJECT = enum.auto()
    PEER = enum.auto()  # timed beside the subjects, and not gated


class Language(enum.Enum):
    """What an implementation is written in. On a CPU the kernel languages run on an interpreter."""

    PYTORCH = enum.auto()
    CUTILE = enum.auto()
    TRITON = enum.auto()
    CUTE = enum.auto()  # which has no interpreter
    FOUND_OUT = enum.auto()  # a user's function, which was seen to launch a kernel in one of those two


@dataclass(frozen=True)
class KnownFault:
    """An expected failure of one version of a peer."""

    peer: str
    version: str
    title: str
    case: str  # the least that shows it
    applies: Callable[[Any], bool]
    symptom: str  # a pattern in the message, so that another fault on such a case still fails
    needs_gpu: bool = False


class Autotuner(NamedTuple):
    """A peer's own way to choose a configuration, for a shape that has no tuning record."""

    function: Function
    last_configuration: Callable[[Any], Configuration] | None = None  # given the family of its candidates


class Configurations(NamedTuple):
    """The configurations that a built-in policy may choose, for `--configuration`."""

    choices: Callable[[Any, Gpu], list[Any]]  # for a case
    fixed: Callable[[Any], AbstractContextManager[None]]


@dataclass(frozen=True)
class Implementation:
    name: str
    label: str  # what really runs
    ready: Callable[[], AbstractContextManager[Function]]  # yields the function, set up so that it never searches
    role: Role = Role.SUBJECT
    language: Language = Language.PYTORCH
    needs_gpu: bool = False  # it runs on no interpreter
    companion: Peer | None = None  # another package without which it does not run
    supports: Supports = Supports()
    tf32: bool = True  # whether its float32 matmuls may be tf32
    load_space: Callable[[], Space] | None = None  # its tuning space
    around_space: Function | None = None  # what runs in a configuration of that, if the space tunes only a part of it
    candidates: Sequence[Mapping[str, Any]] = ()  # or else keyword arguments to search
    autotuner: Autotuner | None = None
    configurations: Configurations | None = None
    # Whether `mambatile` runs the same kernels on a case. With this, a default check takes it on the other cases.
    repeats_ours: Callable[[Any, Gpu], bool] | None = None
    cases: Sequence[Any] = ()  # that it gets besides its operator's
    hopper_label: str = ""  # what really runs where our Hopper kernel can
    outside_space: Callable[[Any, Gpu], bool] | None = None  # whether a case runs kernels that its space does not tune
    known_faults: Sequence[KnownFault] = ()
    variant: str = ""  # what `how` ends in
    on_cpu: bool = False  # set by `registry.resolve`

    @property
    def interpreted(self) -> bool:
        return self.on_cpu and self.language is not Language.PYTORCH

    @property
    def how(self) -> str:
        label = self.hopper_label if self.hopper_label and not self.on_cpu and has_hopper_kernel() else self.label
        return label + ", interpreted" * self.interpreted + self.variant

    @property
    def space(self) -> Space | None:
        return self.load_space() if self.load_space and not self.on_cpu else None

    def unavailable(self, device: torch.device) -> str | None:
        """Return why it cannot run on this device, with the way out."""
        if self.companion and (absence := self.companion.absence()):
            return absence
        if self.needs_gpu and device.type == "cpu":
            return f"{self.name} needs a GPU."
        if self.language is Language.CUTE:
            return (reason := cute_obstacle(device)) and f"{self.name} cannot run: {reason}"
        return cutile_absence(device) if self.language is Language.CUTILE else None


def cutile_absence(device: torch.device) -> str | None:
    problem = toolchain.obstacle(gpu_of(device).arch) if device.type == "cuda" else toolchain.cutile_problem()
    return str(problem) if problem else None


def has_hopper_kernel() -> bool:
    return torch.cuda.is_available() and not cute_obstacle(torch.device("cuda"))


def on_backend(name: str) -> AbstractContextManager[None]:
    """As `mambatile.backend`, but `auto` cannot fall back to PyTorch: without the Hopper kernel it is `cutile`."""
    return mambatile.backend("cutile" if name == "auto" and not has_hopper_kernel() else name)


def of_ours(name: str, function: Function, label: str, **more: Any) -> Implementation:
    """Return one of `BACKENDS`, for a function of `mambatile`."""
    language = {TORCH: Language.PYTORCH, CUTE: Language.CUTE}.get(name, Language.CUTILE)
    more |= {"needs_gpu": name == CUTE}
    return Implementation(name, label, partial(_on_backend, BACKENDS[name], function), language=language, **more)


def on_both_backends(function: Function) -> list[Implementation]:
    """Return our two backends, for an operator that has no matmul and nothing to tune."""
    labels = {OURS: "cuTile", CUTILE: "cuTile", TORCH: "PyTorch"}
    return [of_ours(name, function, label, tf32=False) for name, label in labels.items()]


def without_matmuls(function: Function, mamba_ssm: Function, **more: Any) -> list[Implementation]:
    """Return those, and mamba_ssm's function."""
    return [
        *on_both_backends(function),
        Implementation(
            MAMBA_SSM.name, "Triton", partial(_on_triton, mamba_ssm), Role.PEER, Language.TRITON, tf32=False, **more
        ),
    ]


def of_function(name: str, function: Function, declared: Supports | None = None, **more: Any) -> Implementation:
    """Return a user's function, with what is attached to it. `declared` replaces its own declaration."""
    declared = declared or declared_by(function)
    return Implementation(
        name,
        "user's function" + ", with an untimed prepare step" * isinstance(function, Prepared),
        partial(as_it_is, function),
        needs_gpu=not declared.cpu,
        supports=declared,
        tf32=declared.tf32,
        candidates=getattr(function, CANDIDATES, ()),
        **more,
    )


def of_installed_peers(faults: Sequence[KnownFault]) -> list[KnownFault]:
    return [fault for fault in faults if PEERS[fault.peer].installed_version() == fault.version]


def recognise(faults: Sequence[KnownFault], case: Any, message: str) -> KnownFault | None:
    return next((fault for fault in faults if fault.applies(case) and re.search(fault.symptom, message)), None)


@contextmanager
def _on_backend(name: str, function: Function) -> Iterator[Function]:
    with on_backend(name):
        yield function


@contextmanager
def _on_triton(function: Function) -> Iterator[Function]:
    mamba.import_kernels()
    with as_it_is(function):
        yield function


@contextmanager
def as_it_is(function: Function) -> Iterator[Function]:
    """Yield a function. Without a GPU, the Triton and cuTile kernels of its two passes are interpreted."""
    with interpreters.interpreting():
        yield function
