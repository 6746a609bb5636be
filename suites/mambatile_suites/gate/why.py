"""Why a case is slower: what differs between its two measurements."""

import json
from collections.abc import Iterator
from statistics import median
from typing import Any

from mambatile_suites.gate.model import Details, Usage
from mambatile_suites.gate.wording import duration, percent


def why(now: Details, then: Details) -> Iterator[str]:
    if now.how != then.how:
        yield f"ran as: {then.how} -> {now.how}"
    if now.sm_clock_mhz and then.sm_clock_mhz and median(now.sm_clock_mhz) != median(then.sm_clock_mhz):
        yield f"GPU clock: {median(then.sm_clock_mhz):.0f} MHz -> {median(now.sm_clock_mhz):.0f} MHz"
    for name in {**then.kernel_seconds, **now.kernel_seconds, **then.kernel_usage, **now.kernel_usage}:
        times = _times(now.kernel_seconds.get(name), then.kernel_seconds.get(name))
        used = usage(now.kernel_usage.get(name), then.kernel_usage.get(name))
        yield f"kernel {name}: {'; '.join(filter(None, (times, used)))}"
    after, before = _flat(now.configuration or {}), _flat(then.configuration or {})
    if after.keys() != before.keys():
        yield f"configuration before: {_configuration(then)}"
        yield f"configuration after: {_configuration(now)}"
    elif changed := [f"{name} {before[name]} -> {value}" for name, value in after.items() if value != before[name]]:
        yield f"configuration: {', '.join(changed)}{_source(now)}"


def usage(now: Usage | None, then: Usage | None) -> str:
    """Registers and spills, and shared memory if it changed. A side that was not recorded is a question mark."""
    if now is None and then is None:
        return ""
    names = ["registers", "spill_bytes"]
    if now and then and now.shared_bytes != then.shared_bytes:
        names.append("shared_bytes")
    return ", ".join(
        f"{name.replace('_', ' ')} {getattr(then, name, '?')} -> {getattr(now, name, '?')}" for name in names
    )


def _times(after: float | None, before: float | None) -> str:
    if after is None and before is None:
        return ""
    times = " -> ".join("not seen" if each is None else duration(each) for each in (before, after))
    return times + (f" ({percent(after / before)})" if before and after else "")


def _configuration(details: Details) -> str:
    if details.configuration is None:
        return "none"
    return json.dumps(details.configuration, sort_keys=True) + _source(details)


def _source(details: Details) -> str:
    return f" ({details.configuration_source})" if details.configuration_source else ""


def _flat(configuration: dict[str, Any]) -> dict[str, str]:
    """By `kernel.parameter`."""
    flat: dict[str, str] = {}
    for part, value in configuration.items():
        members = {f"{part}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {part: value}
        flat |= {name: json.dumps(each) for name, each in members.items()}
    return flat
