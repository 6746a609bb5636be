"""The convolution's decode step, `causal_conv1d_update`."""
