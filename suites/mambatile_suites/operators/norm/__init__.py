"""Gated RMSNorm, `rmsnorm_fn`."""
