"""The `mambatile` command, one module per subcommand."""

# Each module defines `command`, which returns a Status, and imports torch only once it runs. Each is a nox session too.
COMMANDS = (
    "run",
    "init",
    "doctor",
    "check",
    "mutate",
    "compile",
    "tune",
    "bench",
    "merge",
    "compare",
    "versus",
    "bisect",
    "accept",
    "report",
    "reproduce",
)
