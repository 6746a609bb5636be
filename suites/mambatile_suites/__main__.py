"""`python -m mambatile_suites` is the `mambatile` command, for a checkout that is not installed."""

from mambatile_suites.cli.app import main

main()
