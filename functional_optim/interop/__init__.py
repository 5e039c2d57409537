"""Moving a training run between PyTorch and JAX."""
