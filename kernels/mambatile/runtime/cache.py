"""Where mambatile keeps what it can find or compile again."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("MAMBATILE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mambatile"
