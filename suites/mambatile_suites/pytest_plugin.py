"""The marker `mambatile`, which turns a test into one for each of the check's cases.

pytest loads this wherever mambatile is installed, so it imports nothing more until it meets the marker.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pytest

MARKER, FIXTURE = "mambatile", "mambatile_case"
DRAWS = 20


class _Planned(NamedTuple):
    function: Callable[..., Any]
    declared: Any
    case: Any


def pytest_configure(config: pytest.Config) -> None:
    usage = f"{MARKER}(impl=None, operator=None, examples={DRAWS}, seed=0)"
    config.addinivalue_line("markers", f"{usage}: check a kernel on the fixed and drawn cases, each as a test")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker(MARKER):
        from mambatile_suites.core.status import CannotJudgeError

        try:
            planned = dict(_plan(*marker.args, **marker.kwargs))
        except CannotJudgeError as error:
            pytest.fail(str(error), pytrace=False)
        if FIXTURE not in metafunc.fixturenames:
            metafunc.fixturenames.append(FIXTURE)
        metafunc.parametrize(FIXTURE, planned.values(), indirect=True, ids=list(planned))


@pytest.fixture
def mambatile_case(request: pytest.FixtureRequest) -> Any:
    """The case of a test that has the marker. Its body runs once the kernel has passed that case."""
    if not hasattr(request, "param"):
        pytest.fail(f"{FIXTURE} is for tests that have @pytest.mark.{MARKER}.", pytrace=False)
    return request.param.case


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    __tracebackhide__ = True
    if item.get_closest_marker(MARKER):
        from mambatile_suites.check.examine import assert_passes
        from mambatile_suites.core.device import default_device

        planned = item.callspec.params[FIXTURE]  # type: ignore[attr-defined]
        try:
            assert_passes(planned.function, planned.declared, planned.case, default_device())
        except NotImplementedError as error:
            pytest.skip(str(error))


def _plan(
    impl: str | Callable[..., Any] | None = None, operator: Any = None, examples: int = DRAWS, seed: int = 0
) -> Iterator[tuple[str, _Planned]]:
    from mambatile_suites import testing
    from mambatile_suites.core import kept, registry, selection
    from mambatile_suites.core.device import default_device
    from mambatile_suites.core.status import CannotJudgeError
    from mambatile_suites.core.supports import declared_by

    among = [registry.load(operator).name] if operator else []
    found: list[tuple[str, Callable[..., Any], Any, str]] = []
    if callable(impl):
        found.append(("", impl, declared_by(impl), (among or [selection.fitting(impl, [])])[0]))
    for name in () if callable(impl) else selection.subjects([impl] if impl else [], among):
        if not registry.is_users(name):
            raise CannotJudgeError(f"The marker takes a function, a project's name or module:function, not {name!r}.")
        [owner] = among or selection.owners(name)
        found.append((f"{name}/", registry.function_of(name), registry.declaration_of(name), owner))
    if not found:
        raise CannotJudgeError("The marker names no impl, and there is none in [tool.mambatile].")
    for label, function, declared, owner in found:
        for mode in registry.load(owner).modes:
            own = [case for case in kept.users(None) if type(case) is mode.case]
            drawn = map(registry.parse_case, testing.drawn_cases(examples, seed, mode))
            fixed = testing.fixed_cases(declared, mode, large=default_device().type == "cuda")
            cases = [*map(registry.parse_case, fixed), *filter(None, map(declared.fit, [*own, *drawn]))]
            if not cases and mode.name == owner:
                raise CannotJudgeError(f"The declaration leaves no case of {owner}.")
            yield from ((label + case.name, _Planned(function, declared, case)) for case in cases)
