"""Writing a run file: first a draft, which is quick, and at the end pytest-benchmark's own JSON."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import document_of, read_document, read_run, write_document

HERE = Path(__file__).parent


def write_draft(path: Path, run: Run) -> None:
    write_document(path, document_of(run), run.header)


def complete(path: Path) -> None:
    """Play a draft back to pytest-benchmark, in a process that needs no torch, and keep what that writes."""
    run = read_run(path)
    if not run.measurements:  # it writes nothing without a benchmark
        return
    with tempfile.TemporaryDirectory() as folder:
        stored = Path(folder, "run.json")
        command = [sys.executable, "-m", "pytest", str(HERE / "test_speed.py"), "-c", str(HERE / "pytest.ini")]
        command += ["-p", "pytest_benchmark.plugin", "-p", f"{__package__}.plugin", "-p", "no:cacheprovider"]
        command += ["-q", "--noconftest", f"--draft={path.resolve()}", f"--benchmark-json={stored}"]
        command += [f"--benchmark-storage={folder}", "--benchmark-quiet"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            printed = (done.stdout + done.stderr)[-2000:]
            raise CannotJudgeError(f"pytest-benchmark failed, and {path} holds the samples alone.\n{printed}".strip())
        write_document(path, read_document(stored), run.header)
