"""The actions' steps, run as a runner would run them, in a scratch repository. Only GitHub itself is stood in for."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from repositories import commit, enter_new, git

from mambatile_suites.scaffold.files import write_all

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the actions need Linux")

ROOT = Path(__file__).parents[3]
GH = """#!/bin/sh
echo "$*" >> "$RUNNER_TEMP/calls"
case "$*" in *--jq*) echo "$FOUND";; esac
"""
# What `mambatile run` and `accept` leave behind, and the arguments that they got.
MAMBATILE = """#!/bin/sh
printf '%s\\n' "$@" >> "$RUNNER_TEMP/arguments"
if [ "$1" = run ]; then mkdir -p results/action; echo '### Failed' > results/action/report.md; exit 1; fi
mkdir -p baselines; echo '{}' > baselines/grid.json; echo "Accepted 2 measurements as baselines/grid.json"
"""


class Runner:
    def __init__(self, folder):
        self.temp, self.artifacts, self.programs = (folder / name for name in ("temp", "artifacts", "programs"))
        for each in (self.temp, self.artifacts, self.programs):
            each.mkdir()
        self.variables = {
            **{name: os.environ[name] for name in ("HOME", "GIT_CONFIG_GLOBAL", "MAMBATILE_CACHE_DIR")},
            **{f"GITHUB_{name}": str(self.temp / name) for name in ("PATH", "OUTPUT", "STEP_SUMMARY")},
            **{"RUNNER_TEMP": str(self.temp), "TMPDIR": str(self.temp), "RUNNER_ENVIRONMENT": "self-hosted"},
            **{"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REPOSITORY": "acme/moe", "GITHUB_REF_NAME": "main"},
            **{"GITHUB_RUN_ID": "7", "GITHUB_RUN_ATTEMPT": "1", "GITHUB_SERVER_URL": "", "CUDA_VISIBLE_DEVICES": "-1"},
            "PATH": os.pathsep.join([str(self.programs), str(Path(sys.executable).parent), os.defpath]),
        }
        self.context = {"github.event.pull_request.head.repo.full_name": "acme/moe", "runner.temp": str(self.temp)}
        self.context |= {"github.event.pull_request.number": "5", "github.token": "none"}
        self.add_program("gh", GH)

    def add_program(self, name, text):
        (self.programs / name).write_text(text)
        (self.programs / name).chmod(0o755)

    def read(self, name):
        return (self.temp / name).read_text()

    def use(self, folder, skip=(), **given):
        """Return the action's exit status, and what it printed."""
        action = yaml.safe_load((ROOT / folder / "action.yml").read_text(encoding="utf-8"))
        inputs = {name: each.get("default") for name, each in action["inputs"].items()}
        assert given.keys() <= inputs.keys()
        self.context |= {f"inputs.{name}": value for name, value in (inputs | given).items()}
        status, printed = 0, ""
        for step in (step for step in action["runs"]["steps"] if step.get("name") not in skip):
            condition = step.get("if", "true")
            if "cancelled" in condition or (not status and self.value(condition)):
                done = self.transfer(step) if "uses" in step else self.run(step, ROOT / folder)
                status, printed = status or done.returncode, printed + done.stdout + done.stderr
        return status, printed

    def value(self, expression):
        python = expression.replace("&&", "and").replace("||", "or")
        python = re.sub(r"\b(inputs|github|runner|steps)\.[\w.-]+", lambda found: repr(self.context[found[0]]), python)
        return eval(python, {"true": True})

    def expanded(self, text):
        return re.sub(r"\$\{\{(.*?)\}\}", lambda found: str(self.value(found[1])), text)

    def transfer(self, step):
        name, path = (self.expanded(step["with"][key]) for key in ("name", "path"))
        source, target = (path, self.artifacts / name) if "upload" in step["uses"] else (self.artifacts / name, path)
        if Path(source).exists():
            shutil.copytree(source, target, dirs_exist_ok=True)
        return subprocess.CompletedProcess([], 0, "", "")

    def run(self, step, action_path):
        variables = self.variables | {name: self.expanded(value) for name, value in step.get("env", {}).items()}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        folder = self.expanded(step.get("working-directory", "."))
        for name in ("PATH", "OUTPUT"):
            (self.temp / name).write_text("")
        variables["GITHUB_ACTION_PATH"] = str(action_path)
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        self.variables["PATH"] = os.pathsep.join([*self.read("PATH").split(), self.variables["PATH"]])
        for name, _, value in (line.partition("=") for line in self.read("OUTPUT").splitlines()):
            self.context[f"steps.{step['id']}.outputs.{name}"] = value
        return done


@pytest.fixture
def runner(tmp_path, monkeypatch):
    enter_new(tmp_path / "repository", monkeypatch)
    return Runner(tmp_path)


@pytest.mark.slow
def test_the_example_passes_from_an_installed_wheel_and_a_planted_fault_turns_it_red(runner):
    pytest.importorskip("cuda.tile")
    shutil.copytree(ROOT / "examples/moe", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("results"))
    commit("Start")
    # pip builds and installs both wheels. What they depend on is this environment's, whose .pth files are not read.
    runner.variables |= {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0", "OMP_NUM_THREADS": "1"}
    runner.variables |= {"PYTHONPATH": os.pathsep.join(site.getsitepackages()), "PIP_IGNORE_INSTALLED": "1"}
    status, printed = runner.use(".", arguments="--examples 5")
    assert (status, "moe-dispatch passed" in printed, "moe-combine passed" in printed) == (0, True, True), printed
    code = "import mambatile_suites; print(mambatile_suites.__file__)"
    assert subprocess.check_output(["python", "-c", code], env=runner.variables, text=True).startswith(str(runner.temp))
    assert runner.read("STEP_SUMMARY").startswith("### Passed: the numbers are right")
    assert {"run.json", "report.html", "junit.xml"} < {each.name for each in (runner.artifacts / "mambatile").iterdir()}

    kernel = Path("src/moe/combining.py")
    kernel.write_text(kernel.read_text().replace("range(TOP)", "range(min(TOP, 5))"))
    status, printed = runner.use(".", skip=["Install"], arguments="--operator combine")
    assert (status, runner.context["steps.run.outputs.status"]) == (1, "1"), printed
    assert runner.use("actions/comment")[0] == 0
    assert re.search("### Failed: moe-combine fails the check on combine-.*top6", runner.read("mambatile-body.md"))


@pytest.mark.parametrize(
    ("place", "event", "origin", "runs"),
    [
        ("self-hosted", "pull_request", "fork/moe", False),
        ("self-hosted", "pull_request", "", False),
        ("self-hosted", "workflow_run", "", False),
        ("github-hosted", "pull_request_target", "fork/moe", False),
        ("github-hosted", "pull_request", "fork/moe", True),
        ("self-hosted", "push", "", True),
    ],
)
def test_a_forks_code_never_runs_on_a_self_hosted_runner(runner, place, event, origin, runs):
    runner.add_program("mambatile", MAMBATILE)
    runner.variables |= {"RUNNER_ENVIRONMENT": place, "GITHUB_EVENT_NAME": event}
    runner.context["github.event.pull_request.head.repo.full_name"] = origin
    Path("results/action").mkdir(parents=True)
    Path("results/action/report.md").write_text("### Passed, some time ago")
    status, _ = runner.use(".", skip=["Install"])
    assert (status, (runner.temp / "arguments").exists()) == ((1, True) if runs else (2, False))
    assert runner.read("STEP_SUMMARY").startswith("### Failed" if runs else "### Cannot judge")


@pytest.mark.parametrize(("found", "call"), [("", " repos/acme/moe/issues/5/comments"), ("8", "issues/comments/8")])
def test_the_comment_step_edits_only_the_comment_with_its_marker(runner, found, call):
    runner.variables["FOUND"] = found
    assert runner.use("actions/comment")[0] == 0
    search, write = runner.read("calls").splitlines()
    marker, verdict, *_ = runner.read("mambatile-body.md").splitlines()
    assert f'startswith("{marker}")' in search
    assert (f"{call} --field body=@" in write, "PATCH" in write) == (True, bool(found))
    assert verdict.startswith("### Cannot judge")


def test_a_proposal_pushes_the_baseline_alone_and_a_users_text_stays_text(runner, tmp_path):
    runner.add_program("mambatile", MAMBATILE)
    commit("Start", {"sub/pyproject.toml": ""})
    git("init", "--bare", tmp_path / "origin")
    git("remote", "add", "origin", tmp_path / "origin")
    reason = 'It\'s "new" $(touch ran) `touch ran`'
    inputs = {"working-directory": "sub", "arguments": "--supports 'a=1 b=$HOME'", "allow-slower": "true"}
    assert runner.use(".", skip=["Install"], accept=reason, **inputs)[0] == 0
    assert runner.read("arguments").splitlines() == [
        *("run", "--supports", "a=1 b=$HOME", "--out", "results/action"),
        *("accept", "results/action/run.json", f"--reason={reason}", "--allow-slower"),
    ]
    git("reset", "--hard")
    with (runner.artifacts / "mambatile/baseline.patch").open("a") as patch:
        patch.write("diff --git a/x b/x\nnew file mode 100644\n--- /dev/null\n+++ b/x\n@@ -0,0 +1 @@\n+x\n")
    assert runner.use("actions/propose", reason=reason, baselines="sub/baselines")[0] == 0
    pushed = git("show", "--name-only", "--format=%b", "baseline/7-1", cwd=tmp_path / "origin")
    assert pushed.split("\n") == [reason, "", "", "sub/baselines/grid.json"]
    assert "pr create --base main --head baseline/7-1" in runner.read("calls")
    assert not list(tmp_path.rglob("ran"))


def test_the_examples_workflow_is_what_init_writes_and_passes_only_inputs_that_exist(runner):
    list(write_all(["outside:my_norm"], [], "", [], None))
    text = Path(".github/workflows/mambatile.yml").read_text()
    assert text == (ROOT / "examples/moe/.github/workflows/mambatile.yml").read_text()
    steps = [step for job in yaml.safe_load(text)["jobs"].values() for step in job["steps"]]
    ours = [(found[1], step) for step in steps if (found := re.fullmatch("OWNER/mambatile(.*)@COMMIT", step["uses"]))]
    assert len(ours) == 4
    for folder, step in ours:
        action = yaml.safe_load(Path(f"{ROOT}{folder}/action.yml").read_text(encoding="utf-8"))
        assert step.get("with", {}).keys() <= action["inputs"].keys()
