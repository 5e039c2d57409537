"""How `fo.grad` finds which gradients are absent, shared or sparse."""
