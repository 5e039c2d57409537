"""Where the memory of a compiled training step goes."""
