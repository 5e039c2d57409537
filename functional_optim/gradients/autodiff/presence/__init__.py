"""The core of `fo.grad`: which leaves the loss reaches. It computes no gradient.

`tape` records a plan while the loss runs, `notes` records what is known only at run time, and `reach` walks
back from the loss. Nothing here imports a saving, or the analysis of slices and rows in `parts/`.
"""
