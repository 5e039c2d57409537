"""Everything that we use of JAX which JAX does not promise to keep.

The rest of the package names no primitive, reads no equation's parameters and touches no MLIR. Nothing here
may fail on import. tests/jax_compat has a test for each assumption.
"""
