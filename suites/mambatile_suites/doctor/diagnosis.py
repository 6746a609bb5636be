"""The checks of `doctor`. This process imports neither torch nor cuTile."""

import json
import os
import sys
from contextlib import closing
from dataclasses import asdict, astuple, dataclass
from importlib import metadata
from typing import Literal

from mambatile.runtime import toolchain
from mambatile.runtime.cute import toolchain as cute
from mambatile.runtime.driver import Driver, driver_problem, find_driver
from mambatile.runtime.setup_fault import SetupFault, export_variable, pip_install, unset_variables
from mambatile.runtime.tileiras import Tileiras, find_tileiras
from mambatile.runtime.workers import Worker, WorkerError
from mambatile_reference.peers import PEERS, Peer
from mambatile_suites.doctor import probes
from mambatile_suites.gate.model import Stack
from mambatile_suites.stacks.current import current_stack, public, stack_lines

PROBE_SECONDS = 180  # a first import of torch from a network drive takes minutes
ARCH_WITHOUT_GPU = 90  # of the compile check's targets, it needs the newest tileiras


@dataclass(frozen=True)
class Finding:
    subject: str
    state: Literal["ok", "note", "not run", "problem"]
    text: str
    fix: str | None = None  # every problem has one, and a note may
    log: str | None = None  # what a probe that failed printed


@dataclass(frozen=True)
class Verdict:
    device: str  # "cuda:0", or "cpu" where there is no GPU
    name: str
    arch: int | None
    backend: str | None  # None: a call raises
    why: str


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    devices: list[Verdict]
    tileiras: Tileiras | None
    stack: Stack

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.state == "problem"]


def diagnose() -> Diagnosis:
    driver = find_driver()
    cards = {f"cuda:{index}": card for index, card in enumerate(driver.cards if driver else [])}
    archs = sorted({card.arch for card in cards.values() if not toolchain.gpu_problem(card.arch)})
    with closing(Worker()) as worker:
        found_driver, torch = _driver(driver), _torch(worker, driver)
        cutile = _cutile(worker, torch)
        compilers = {arch: _tileiras(arch) for arch in archs or [ARCH_WITHOUT_GPU]}
        findings = [found_driver, torch, cutile, *compilers.values()]
        for index, (device, card) in enumerate(cards.items()):
            first = cards["cuda:0"]
            if problem := toolchain.gpu_problem(card.arch):
                accepted = os.environ.get(probes.BACKEND) == "torch"
                findings.append(Finding(device, "note", problem.cause) if accepted else _failed(device, problem))
            elif cutile.state == "ok" and (problem := toolchain.mixed_gpus_problem(card.arch, first.arch, index)):
                findings.append(_failed(device, problem))
            else:
                findings.append(_kernel(worker, card.arch, device, [found_driver, torch, cutile, compilers[card.arch]]))
        if not cards:
            findings.append(_kernel(worker, ARCH_WITHOUT_GPU, None, [torch, cutile, *compilers.values()]))
        findings.append(_cute(worker, torch, any(card.arch == cute.ARCH for card in cards.values())))
        devices = []
        for device in cards or ["cpu"]:
            backend, why, faults = _backend(worker, device, torch)
            name, arch = astuple(cards[device]) if cards else ("no GPU", None)
            devices.append(Verdict(device, name, arch, backend, why))
            findings += faults
    findings += map(_peer, PEERS.values())
    return Diagnosis(list(dict.fromkeys(findings)), devices, find_tileiras(), current_stack())


def _failed(subject: str, problem: SetupFault, log: str | None = None) -> Finding:
    return Finding(subject, "problem", problem.cause, problem.fix, log)


def _driver(driver: Driver | None) -> Finding:
    if problem := driver_problem(driver):
        return _failed("driver", problem)
    if driver is None:
        return Finding("driver", "note", "No NVIDIA driver, so no GPU: kernels are compiled and interpreted only.")
    text = f"{driver.version}, for CUDA {driver.cuda[0]}.{driver.cuda[1]}"
    if driver.cards:
        return Finding("driver", "ok", text)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    why = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    return Finding("driver", "note", f"{text}, but no GPU is visible{why}.")


def _torch(worker: Worker, driver: Driver | None) -> Finding:
    try:
        version = public(metadata.version("torch"))
    except metadata.PackageNotFoundError:
        version = None
    try:
        torch = worker.call(probes.probe_torch, timeout=PROBE_SECONDS)
    except WorkerError as error:
        worker.stop()  # half of torch may be loaded
        # With its dependencies: what is missing is often one of the CUDA libraries.
        fix = pip_install("--force-reinstall", f"torch=={version}") if version else pip_install("torch")
        return Finding("torch", "problem", f"torch does not import: {error.reason.rstrip('.')}.", fix, error.log)
    text = f"{torch.version}, built for {f'CUDA {torch.cuda}' if torch.cuda else 'the CPU alone'}"
    if driver and len(driver.cards) > torch.gpus and not driver_problem(driver):
        cause = f"torch {text}, sees {torch.gpus} of the driver's {len(driver.cards)} GPUs. {torch.warnings}".strip()
        if sys.platform == "win32":
            cause += " On Windows, only PyTorch's own package index has CUDA builds."
        # === leaves out the builds with a local tag, such as +cpu.
        return Finding("torch", "problem", cause, pip_install("--force-reinstall", f"torch==={public(torch.version)}"))
    return Finding("torch", "ok", text)


def _cutile(worker: Worker, torch: Finding) -> Finding:
    try:
        version, compiler = worker.call(probes.probe_cutile, timeout=PROBE_SECONDS)
    except WorkerError as error:
        worker.stop()
        problem = toolchain.cutile_failure(error.reason)
        if not toolchain.cutile_has_wheel():
            return Finding("cuTile", "not run", problem.cause)
        if torch.state == "problem" and error.reason.rstrip(".") in torch.text:
            return Finding("cuTile", "not run", "It imports torch, and fails with it.")
        return _failed("cuTile", problem, error.log)
    ours = find_tileiras()
    if ours and (compiler is None or compiler.resolve() != ours.path.resolve()):
        cause = f"cuTile {version} will run {compiler or 'no tileiras'}, not {ours.path}, which was checked."
        return _failed("cuTile", SetupFault(cause, export_variable(toolchain.CHOICE, str(ours.path))))
    return Finding("cuTile", "ok", version)


def _cute(worker: Worker, torch: Finding, has_hopper: bool) -> Finding:
    """Only a Hopper GPU needs it, and there cuTile stands in at a loss of speed."""
    problem, log = cute.install_problem(), None
    if not problem and torch.state == "problem":
        return Finding("CuTe DSL", "not run", "It was not imported, because of torch.")
    try:
        problem = problem or worker.call(probes.probe_cute, timeout=PROBE_SECONDS)
    except WorkerError as error:
        worker.stop()
        problem, log = cute.import_failure(error.reason), error.log
    if not problem:
        return Finding("CuTe DSL", "ok", cute.builds()[cute.DSL])
    if has_hopper and sys.platform == "linux" and os.environ.get(probes.BACKEND, "") in ("", "auto", "cute"):
        return _failed("CuTe DSL", problem, log)
    return Finding("CuTe DSL", "note", f"{problem.cause} Only the Hopper kernel needs it.", problem.fix, log)


def _tileiras(arch: int) -> Finding:
    tileiras = find_tileiras()
    if not tileiras and not toolchain.cutile_has_wheel():
        return Finding("tileiras", "not run", "cuTile has no wheel for this platform.")
    if problem := toolchain.tileiras_problem(arch):
        return _failed("tileiras", problem)
    assert tileiras
    lines = [f"{tileiras.version} at {tileiras.path} (from {tileiras.origin})"]
    lines += [f"with {part.name} {part.version} at {part.path or 'an unknown place'}" for part in tileiras.parts]
    if tileiras.origin not in ("pip", toolchain.CHOICE) and (fault := toolchain.pip_fault()):
        return Finding("tileiras", "note", "\n".join([*lines, fault]), toolchain.tileiras_install())
    return Finding("tileiras", "ok", "\n".join(lines))


def _kernel(worker: Worker, arch: int, device: str | None, needs: list[Finding]) -> Finding:
    where = f"on {device}" if device else f"for sm_{arch}"
    if waiting := [finding.subject for finding in needs if finding.state in ("problem", "not run")]:
        return Finding("kernel", "not run", f"Not tried {where}, because of {' and '.join(waiting)}.")
    try:
        worker.call(probes.compile_kernel, arch, timeout=PROBE_SECONDS)
    except WorkerError as error:
        worker.stop()
        cause = f"A small kernel does not compile for sm_{arch}: {error.reason}"
        return _failed("kernel", SetupFault(cause, toolchain.tileiras_replacement()), error.log)
    if device is None:
        return Finding("kernel", "ok", f"A small kernel compiled {where}. With no GPU, it was not run.")
    try:
        worker.call(probes.run_kernel, device, timeout=PROBE_SECONDS)
    except WorkerError as error:
        worker.stop()  # a CUDA error outlives the call
        cause = f"A small kernel compiles, but fails {where}: {error.reason}\nSee whether the GPU is busy or faulty."
        return _failed("kernel", SetupFault(cause, "nvidia-smi -q -d MEMORY,COMPUTE,PIDS,ECC"), error.log)
    return Finding("kernel", "ok", f"A small kernel compiled, and ran {where} with the right result.")


def _backend(worker: Worker, device: str, torch: Finding) -> tuple[str | None, str, list[Finding]]:
    if torch.state == "problem":
        return None, torch.text, []
    try:
        return *worker.call(probes.probe_backend, device, timeout=PROBE_SECONDS), []
    except WorkerError as error:
        # The variable names no backend that this release has. Any other cause is a finding already.
        misnamed = error.exception in ("ValueError", "NotImplementedError")
        fault = _failed("backend", SetupFault(error.reason.partition(": ")[2], unset_variables(probes.BACKEND)))
        return None, f"Choosing a backend fails: {error.reason}", [fault] * misnamed


def _peer(peer: Peer) -> Finding:
    """Peers are optional, so none is ever a problem."""
    version = peer.installed_version()
    if version is None:
        if sys.platform != "linux":
            return Finding(peer.name, "note", str(peer.absence()))
        return Finding(peer.name, "note", "Not installed, so nothing is compared with it.", peer.install)
    if public(version) != peer.version:
        return Finding(peer.name, "note", f"{version}, but our adapter was written for {peer.version}.", peer.install)
    return Finding(peer.name, "ok", version)


FORMAT = 1
LOG_LINES = 6


def as_text(diagnosis: Diagnosis) -> str:
    lines, width = [], max(len(finding.subject) for finding in diagnosis.findings) + 2
    for finding in diagnosis.findings:
        first, *rest = finding.text.splitlines()
        rest += [f"| {line}" for line in (finding.log or "").strip().splitlines()[-LOG_LINES:]]
        rest += [f"fix: {finding.fix}"] if finding.fix else []
        state = finding.state.upper() if finding.state == "problem" else finding.state
        head = f"{state:<9}{finding.subject:<{width}}"
        lines += [head + first, *(" " * len(head) + line for line in rest)]
    lines.append("")
    for verdict in diagnosis.devices:
        name = f"{verdict.name}, sm_{verdict.arch}" if verdict.arch else verdict.name
        backend = f"the {verdict.backend} backend will run" if verdict.backend else "no backend will run"
        lines.append(f"{verdict.device} ({name}): {backend}. {verdict.why}")
    count = len(diagnosis.problems)
    closing = f"Problems: {count}. Each has its fix above." if count else "No problems."
    return "\n".join([*lines, "", *stack_lines(diagnosis.stack), "", closing])


def as_json(diagnosis: Diagnosis) -> str:
    return json.dumps({"format": FORMAT, "ok": not diagnosis.problems, **asdict(diagnosis)}, indent=2, default=str)
