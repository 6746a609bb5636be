"""The chunked scan, `mamba_chunk_scan_combined`."""
