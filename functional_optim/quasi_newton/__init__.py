"""LBFGS, which needs products over the whole tree and its own calls of the loss, and so is not a `Rule`."""
