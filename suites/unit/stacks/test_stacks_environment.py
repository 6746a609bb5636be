"""Real environments and the real pip, fed with tiny wheels from a folder."""

import subprocess
import zipfile
from dataclasses import replace

import pytest

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.stacks import environment
from mambatile_suites.stacks.environment import RECEIPT, stack_python
from mambatile_suites.stacks.plan import Command, Plan

pytest.importorskip("virtualenv")


@pytest.fixture
def step(tmp_path):
    for version in ("1", "2"):
        with zipfile.ZipFile(tmp_path / f"toy-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("toy.py", f"print({version})")
            wheel.writestr(f"toy-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: toy\nVersion: {version}")
            wheel.writestr(f"toy-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"toy-{version}.dist-info/RECORD", "")
    return lambda line: Command(line, [line], ["--no-index", f"--find-links={tmp_path}"])


@pytest.fixture
def installs(monkeypatch):
    """Stands in for pip where only the decision to call it is tested."""
    done = []
    monkeypatch.setattr(environment, "install", lambda python, step: done.append(step.title))
    return done


def toy_version(python):
    return subprocess.check_output([python, "-I", "-c", "import toy"], text=True).strip()


def test_an_environment_changed_behind_our_back_is_rebuilt(tmp_path, step, capfd, monkeypatch):
    # pip must not take a copy on PYTHONPATH for an installed one.
    with zipfile.ZipFile(tmp_path / "toy-1-py3-none-any.whl") as wheel:
        wheel.extractall(tmp_path / "elsewhere")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "elsewhere"))
    plan = Plan("stack", [replace(step("toy"), constraints=["toy==1"])], floating=False)
    python = stack_python(plan, tmp_path)
    environment.install(python, step("toy==2"))
    assert toy_version(python) == "2"
    assert toy_version(stack_python(plan, tmp_path)) == "1"
    output = capfd.readouterr()
    assert "no longer holds toy-1" in output.err
    assert output.out == ""


def test_a_failed_install_cannot_be_judged_and_is_not_taken_for_a_finished_one(tmp_path, step):
    plan = Plan("stack", [step("toy==3")], floating=False)
    with pytest.raises(CannotJudgeError, match=r"pip install.*--no-venv"):
        stack_python(plan, tmp_path)
    assert not (tmp_path / "stack" / RECEIPT).exists()


def test_a_stack_is_installed_again_only_when_its_lock_changes_or_its_receipt_is_damaged(tmp_path, step, installs):
    first, second = (Plan("stack", [step(line)], floating=False) for line in ("toy==1", "toy==2"))
    for plan in (first, replace(first, steps=[replace(step("toy==1"), title="renamed")]), second, second):
        stack_python(plan, tmp_path)
    assert installs == ["toy==1", "toy==2"]
    (tmp_path / "stack" / RECEIPT).write_text("[", encoding="utf-8")
    stack_python(second, tmp_path)
    assert installs == ["toy==1", "toy==2", "toy==2"]


def test_a_floating_stack_is_resolved_each_time_in_place(tmp_path, step, installs):
    plan = Plan("stack", [step("toy")], floating=True)
    kept = stack_python(plan, tmp_path).with_name("kept")
    kept.touch()
    stack_python(plan, tmp_path)
    assert installs == ["toy", "toy"]
    assert kept.exists()
