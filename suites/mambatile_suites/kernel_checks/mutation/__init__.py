"""Would the equivalence suite notice a fault in the kernels? Mutants of their source, run on the interpreter."""
