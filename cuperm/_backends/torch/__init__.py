"""torch tensors, with their gradients and their tracers."""
