"""One module for each file of kernels/: what it takes, its plans, and its tables."""
