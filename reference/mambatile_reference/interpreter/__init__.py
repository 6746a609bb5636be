"""Runs the source of cuTile kernels on CPU tensors, rounding as a GPU does and forgiving less."""
