"""The causal convolution, `causal_conv1d_fn`."""
