"""The causal depthwise convolution before the scan, and its decode step."""
