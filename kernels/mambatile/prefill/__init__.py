"""Prefill for serving: the scan over a packed row of requests, whose states live in a pool."""
