"""Cheaper ways to compute the gradients that the core finds. None changes a value, a flag or a kind.

`choice` says when each applies. Where one does not, JAX's plain derivative is used.
"""
