"""Checking a JAX port against the PyTorch run that it came from."""
