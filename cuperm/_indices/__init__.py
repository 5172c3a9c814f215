"""Validation and analysis of indices on the host, using only NumPy."""
