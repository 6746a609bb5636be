"""A whole layer, `mamba_split_conv1d_scan_combined`."""
