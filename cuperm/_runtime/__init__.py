"""From programs to running kernels."""
