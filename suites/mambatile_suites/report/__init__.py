"""Runs and verdicts, written for people. Reads files alone: no torch, no GPU."""
