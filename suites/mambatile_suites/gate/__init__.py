"""Run files, baselines and verdicts. Reads files alone: no torch, no GPU."""
