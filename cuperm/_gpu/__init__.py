"""From plans to running kernels."""
