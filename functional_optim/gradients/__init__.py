"""The three kinds of gradient leaf, their life cycle, clipping and differentiation."""
