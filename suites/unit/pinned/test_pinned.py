"""What users rely on: the documented names, the stored files' verdicts, the case names and a seed's cases.

These tests use public names alone, and `pinned.json` holds what they gave. A refactoring changes neither.
"""

import hashlib
import inspect
import json
import pkgutil
from importlib import metadata
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from mambatile_suites import testing
from mambatile_suites.cli.app import application

ROOT = Path(__file__).parents[3]
PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text(encoding="utf-8"))


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def parameters(name):
    found = pkgutil.resolve_name(name)
    return list(inspect.signature(found).parameters) if callable(found) else []


def options(command):
    return sorted(flag for each in typer.main.get_command(application()).commands[command].params for flag in each.opts)


def stored(name):
    [path] = [*ROOT.glob(f"baselines/*/{name}"), *ROOT.glob(f"suites/unit/**/{name}")]
    return str(path)


def verdict(pair):
    done = CliRunner().invoke(
        application(("compare",)), ["compare", *map(stored, pair.split())], env={"COLUMNS": "999"}
    )
    return [done.exit_code, done.output.rpartition("\n\n")[2].splitlines()[0]]


def layout(case):
    inputs = testing.make_inputs(case, "meta").items()
    return [[name, str(each.dtype), each.shape, each.stride()] for name, each in inputs if torch.is_tensor(each)]


def layouts(name):
    cases = [each["params"]["case"] for each in json.loads(Path(stored(name)).read_bytes())["benchmarks"]]
    return digest([[case, layout(case)] for case in dict.fromkeys(cases)])


@pytest.mark.parametrize("name", PINNED["names"])
def test_a_documented_name_keeps_its_parameters(name):
    if name.startswith(("mambatile.ssd", "mambatile_reference:interpret")):
        pytest.importorskip("cuda.tile")
    assert parameters(name)[: len(PINNED["names"][name])] == PINNED["names"][name]


@pytest.mark.parametrize("command", PINNED["commands"])
def test_a_command_keeps_its_options(command):
    assert set(options(command)) >= set(PINNED["commands"][command])


@pytest.mark.parametrize("pair", PINNED["verdicts"])
def test_stored_runs_keep_their_verdict(pair):
    assert verdict(pair) == PINNED["verdicts"][pair]


@pytest.mark.parametrize("name", PINNED["layouts"])
def test_a_stored_case_name_keeps_its_meaning(name):
    assert layouts(name) == PINNED["layouts"][name]


@pytest.mark.parametrize("operator", PINNED["fixed"])
def test_no_fixed_case_is_lost(operator):
    assert set(testing.fixed_cases(operator=operator, large=True)) >= set(PINNED["fixed"][operator].split())


@pytest.mark.skipif(metadata.version("hypothesis") != PINNED["hypothesis"], reason="each release draws its own")
@pytest.mark.parametrize("operator", PINNED["draws"])
def test_a_seed_draws_the_same_cases(operator):
    assert digest([testing.drawn_cases(45, seed, operator) for seed in (0, 7)]) == PINNED["draws"][operator]
