"""CuTe DSL: whether it can run, compiling and launching with it, and the instructions that it lacks."""
