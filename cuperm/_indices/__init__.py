"""Indices on the host, with NumPy alone."""
