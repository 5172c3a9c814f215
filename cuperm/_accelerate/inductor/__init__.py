"""`accelerate` under torch.compile: a pass that puts cuperm's kernels into Inductor's graphs."""
