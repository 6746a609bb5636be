"""Reading a TOML file that a user has written."""

import tomllib
from pathlib import Path
from typing import Any

from mambatile_suites.core.status import CannotJudgeError

MOST_BYTES = 2**20


def read_table(path: Path) -> dict[str, Any]:
    """Raises CannotJudgeError with a sentence that is to follow the file's name."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise CannotJudgeError(f"It is larger than the {MOST_BYTES // 2**20} MiB that it may be.")
        # Windows PowerShell's `>` writes UTF-16.
        return tomllib.loads(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise CannotJudgeError(f"{error.strerror}.") from None
    except UnicodeError:
        raise CannotJudgeError("It is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise CannotJudgeError(f'It is not TOML: {error}. Text needs quotes, as in dtype = "bf16".') from None
