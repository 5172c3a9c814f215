"""What is worked out from the indices themselves, on the host, with NumPy alone."""
