"""What the arguments after `nox --` ask for, and whether this machine can give it."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from mambatile.runtime.driver import driver_problem, find_driver
from mambatile_reference.peers import PEERS
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.stacks.locks import DEFAULT, Flavour, Pin, parse_pin

ENGINES = "engines"  # the default stack, with the kernels of vLLM and SGLang
SHORT_NAMES = {"cutile": "cuda-tile", "tileiras": "nvidia-cuda-tileiras"}
# tileiras works only beside the ptxas and libnvvm of its own major.minor release. Their patch numbers are their own.
BESIDE_TILEIRAS = ("nvidia-cuda-nvcc", "nvidia-nvvm")


@dataclass(frozen=True)
class StackRequest:
    stack: str  # a shipped lock's name, "latest", or the path of a lock file
    overrides: dict[str, Pin]  # by package name
    chosen: bool  # whether --stack or --with was given
    no_gpu: bool
    require_gpu: bool
    wait_for_gpu: bool
    rest: list[str]  # for the command


def parse_request(arguments: Sequence[str]) -> StackRequest:
    parser = argparse.ArgumentParser(prog="nox --", add_help=False, allow_abbrev=False)
    parser.add_argument("--stack", metavar="NAME|latest|FILE")
    parser.add_argument("--with", dest="overrides", metavar="PACKAGE==VERSION", action="append", default=[])
    gpu = parser.add_mutually_exclusive_group()
    gpu.add_argument("--no-gpu", action="store_true")
    gpu.add_argument("--require-gpu", action="store_true")
    parser.add_argument("--wait-for-gpu", action="store_true")
    options, rest = parser.parse_known_args(arguments)
    overrides = {pin.name: pin for text in options.overrides for pin in override_pins(text)}
    chosen = options.stack is not None or bool(overrides)
    stack = DEFAULT if options.stack in (None, ENGINES) else options.stack
    if options.stack == ENGINES:
        lines = [f"{peer.distribution}=={peer.version}" for peer in PEERS.values() if peer.is_engine]
        overrides = {pin.name: pin for line in lines for pin in override_pins(line)} | overrides
    return StackRequest(stack, overrides, chosen, options.no_gpu, options.require_gpu, options.wait_for_gpu, rest)


def override_pins(text: str) -> list[Pin]:
    pin = parse_pin(text, "--with")
    if pin.name not in SHORT_NAMES:
        return [pin]
    named = parse_pin(SHORT_NAMES[pin.name] + text.strip()[len(pin.name) :], "--with")
    if pin.name != "tileiras" or pin.version is None:
        return [named]
    release = ".".join([*pin.version.split(".")[:2], "*"])
    return [named, *(Pin(name, release, f"{name}=={release}", pin.applies) for name in BESIDE_TILEIRAS)]


def require_gpu() -> None:
    driver = find_driver()
    if problem := driver_problem(driver):
        raise CannotJudgeError(f"--require-gpu was given. {problem.cause}\nFix: {problem.fix}")
    if driver is None or not driver.cards:
        raise CannotJudgeError(
            "--require-gpu was given, but no NVIDIA GPU is visible. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or leave the option out."
        )


def choose_flavour(request: StackRequest, *, uses_gpu: bool) -> Flavour:
    """Which of a stack's two locks to install. A driver that cannot serve stops a job that is there for the GPU."""
    driver = None if request.no_gpu else find_driver()
    problem = driver_problem(driver)
    if problem is None:
        return "gpu" if driver and driver.cards else "cpu"
    diagnosis = f"{problem.cause}\nFix: {problem.fix}"
    if uses_gpu:
        raise CannotJudgeError(f"{diagnosis}\nNothing was installed.")
    print(f"warning: {diagnosis}\nGoing on with the CPU lock.", file=sys.stderr)
    return "cpu"
