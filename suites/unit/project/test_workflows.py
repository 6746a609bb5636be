"""What the workflows rely on in nox and the commands, and the rules that keep the runners safe."""

import ast
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import typer
import yaml

from mambatile_suites.cli.app import application
from mambatile_suites.core.grids import select
from mambatile_suites.stacks import gpu_lock
from mambatile_suites.stacks.plan import make_plan
from mambatile_suites.stacks.request import parse_request
from mambatile_suites.stacks.sessions import FILE_COMMANDS

ROOT = Path(__file__).parents[3]
WORKFLOWS = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / ".github/workflows").glob("*.yml")}
USERS = (ROOT / "examples/moe/.github/workflows/mambatile.yml").read_text(encoding="utf-8")
ACTIONS = [path.read_text(encoding="utf-8") for path in (ROOT / "action.yml", *ROOT.glob("actions/*/action.yml"))]
JOBS = [job for text in (*WORKFLOWS.values(), USERS) for job in yaml.safe_load(text)["jobs"].values()]
STEPS = [
    step for each in (*JOBS, *(yaml.safe_load(text)["runs"] for text in ACTIONS)) for step in each.get("steps", [])
]
SCRIPTS = [step["run"] for step in STEPS if "run" in step]


def test_every_nox_line_of_the_workflows_is_one_that_its_command_takes():
    lines = [line for script in SCRIPTS for line in script.split("\n")]
    [given] = [step["with"] for step in STEPS if "command" in step.get("with", {})]
    switched_on = re.sub(r"\$\{\{[^{}]*&& (?:format\()?'(.*?)'.*?\}\}", r"\1", given["arguments"]).replace("{0}", "7")
    lines.append(re.sub(r"\$\{\{.*?\}\}", "1", f"{given['command']} {switched_on}"))
    calls = [found.groups() for line in lines if (found := re.search(r"nox -s (\w+) .*?-- (.*)", line))]
    assert {name for name, _ in calls} == {"check", "run", "merge", "accept", "tests"}
    commands = typer.main.get_command(application()).commands
    for name, arguments in (call for call in calls if call[0] != "tests"):
        expanded = re.sub(r"\$\{\w+:\+(.*?)\}", r"\1", arguments).replace("$GITHUB_RUN_NUMBER", "7")
        request = parse_request(shlex.split(expanded))
        commands[name].make_context(name, request.rest)  # raises for an unknown option or a stray word
        assert request.wait_for_gpu == request.require_gpu == (name == "run")


def test_each_night_gates_every_stored_grid_and_one_proposal_can_store_them_all():
    stored = {path.stem for path in ROOT.glob("baselines/nvidia-*/*/*.json")} - {"repeat", "ablation", "chunks"}
    [nightly] = re.findall(r"grid: \[(.*)\]", WORKFLOWS["nightly.yml"])
    [proposed] = re.findall(r"'(\[\"quick.*\])'", WORKFLOWS["baseline.yml"])
    assert set(nightly.split(", ")) == set(ast.literal_eval(proposed)) == stored
    [whole] = re.findall(r"contains\(fromJSON\('(.*)'\), inputs.grid", WORKFLOWS["gpu-grid.yml"])
    assert {grid for grid in stored if len(select(grid)) < 9} == set(ast.literal_eval(whole))  # nine shards at most


def test_no_waiting_run_of_another_commit_is_cancelled():
    groups = [group for text in WORKFLOWS.values() for group in re.findall(r"group: (.*)", text)]
    assert groups
    assert all("pull_request.number || github.sha" in group for group in groups)


def test_no_expression_is_expanded_in_a_shell_and_every_action_is_pinned():
    assert not [script for script in SCRIPTS if "${{" in script]
    actions = [step["uses"] for step in STEPS if "uses" in step]
    assert not [each for each in actions if not re.fullmatch(r"\./.*|OWNER/mambatile.*|.*@[0-9a-f]{40}", each)]


def test_each_self_hosted_job_turns_forks_away_and_cannot_write():
    ours, users = [job for job in JOBS if "self-hosted" in job.get("runs-on", "")]
    for job in (ours, users):
        assert "github.event.pull_request.head.repo.full_name == github.repository" in job["if"]
        assert (job["permissions"], "secrets." in str(job)) == ({"contents": "read"}, False)
    assert not any(re.search("pull_request_target|workflow_run", text) for text in (*WORKFLOWS.values(), USERS))


def test_the_files_stack_holds_every_package_that_its_commands_import():
    [step] = make_plan(parse_request(["--stack", "files"]), "gpu", ROOT).steps
    assert all(any(line.startswith(f"{name}==") for line in step.constraints) for name in step.requirements)
    code = f"import sys, mambatile_suites.cli.app as app; app.application({FILE_COMMANDS})\n"
    code += "print([module.__file__ for name, module in sys.modules.items() if name.startswith('mambatile')])"
    code = f"import sys; sys.path[:0] = {sys.path!r}\n{code}"
    files = ast.literal_eval(subprocess.check_output([sys.executable, "-c", code], text=True))
    sources = "\n".join(Path(file).read_text(encoding="utf-8") for file in files)
    imported = set(re.findall(r"^(?:from|import) (?!mambatile)(\w+)", sources, re.M)) - sys.stdlib_module_names
    assert {"typer", "jinja2"} <= imported <= set(step.requirements)


def test_a_second_job_waits_for_the_same_gpu_and_not_for_another(monkeypatch, tmp_path):
    pytest.importorskip("filelock")
    events, waiting = [], threading.Event()
    monkeypatch.setattr(gpu_lock.tempfile, "gettempdir", lambda: tmp_path)
    monkeypatch.setattr(gpu_lock, "say", lambda message: waiting.set())

    def job(name, gpus):
        def work():
            with gpu_lock.gpu_turn():
                events.append(name)

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with gpu_lock.gpu_turn():
        job("another GPU", "1,0").join(30)
        second = job("the same GPU", "0,1")
        assert waiting.wait(30)
        events.append("the first ends")
    second.join(30)
    assert events == ["another GPU", "the first ends", "the same GPU"]
