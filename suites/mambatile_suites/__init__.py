"""The judges: equivalence, benchmarks, the compile check, the gate and the reports."""
