"""The `mambatile` command, one module per subcommand."""
