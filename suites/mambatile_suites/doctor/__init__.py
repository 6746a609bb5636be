"""Finding out what keeps the kernels from running here, and how to fix it."""
