"""The convolution over packed requests, `causal_conv1d_varlen`."""
