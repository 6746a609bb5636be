"""Software stacks: naming the one that is running, and installing one for nox. Imports no torch."""
