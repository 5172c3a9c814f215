"""What torch alone needs, on top of cuperm._arrays.torch_tensors."""
