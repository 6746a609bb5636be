"""The convolution's decode step as serving engines call it: `causal_conv1d_update` with its keywords."""
