"""One module for each file in kernels/, which computes that kernel's launch configurations."""
