"""Scratch git repositories."""

import os
import subprocess
from pathlib import Path


def git(*arguments, cwd=None):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout.strip()


def enter_new(folder, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:  # a hook's would name the real repository
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    git("init", "--initial-branch=main")


def commit(message, files=()):
    for name, text in dict(files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    git("add", "--all")
    git("commit", "--allow-empty", "--message", message)
    return git("rev-parse", "HEAD")
