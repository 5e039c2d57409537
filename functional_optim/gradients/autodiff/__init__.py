"""`fo.grad`: `presence/` finds which gradients exist, and `savings/` makes them cheaper to compute."""
