"""Runs the `mambatile` command as a user would, in a process of its own and without a GPU."""

import os
import subprocess
import sys


def mambatile(*arguments, cwd=None, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "-1", **variables}
    command = [sys.executable, "-m", "mambatile_suites", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment | {"COLUMNS": "200"}, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr
