"""Prefill for serving, `mamba_chunk_scan_varlen`."""
