"""A run's provenance as named facts, and which of them differ between two runs."""

from dataclasses import dataclass

from mambatile_suites.gate.model import Header, Stack


@dataclass(frozen=True)
class Change:
    name: str
    before: str
    after: str


def provenance(header: Header) -> dict[str, str]:
    device, commit = header.device, header.commit
    facts = {
        "Device": device.name,
        "Compute capability": device.capability,
        "Device memory": device.memory_bytes and f"{device.memory_bytes / 2**30:.0f} GiB",
        "Highest GPU clock": device.max_sm_clock_mhz and f"{device.max_sm_clock_mhz} MHz",
        "Highest memory clock": device.max_memory_clock_mhz and f"{device.max_memory_clock_mhz} MHz",
        "Power limit": device.power_limit_watts and f"{device.power_limit_watts:g} W",
        "Commit": commit.id and commit.id[:12] + (" with uncommitted changes" if commit.dirty else ""),
        "Grid": header.grid,
        "Stack": header.stack.name,
    }
    return {name: value for name, value in facts.items() if value}


def changes(new: Header, base: Header) -> list[Change]:
    """Machine and commit first, then the stack's components, then the packages."""
    return _differing(_facts(new), _facts(base)) + _differing(new.stack.packages, base.stack.packages)


def stack_changes(new: Stack, base: Stack) -> list[Change]:
    """The components alone: the compilers, the peers, PyTorch, the driver and the system."""
    return _differing(_versions(new), _versions(base))


def _versions(stack: Stack) -> dict[str, str]:
    return {each.name: each.actual for each in stack.components if each.actual}


def _facts(header: Header) -> dict[str, str]:
    return provenance(header) | _versions(header.stack)


def _differing(new: dict[str, str], base: dict[str, str]) -> list[Change]:
    names = (name for name in base | new if base.get(name) != new.get(name))
    return [Change(name, base.get(name, "absent"), new.get(name, "absent")) for name in names]
