"""What the kernels are held against."""
