"""Checks of our own kernels that need no GPU: the compile check and mutation."""
