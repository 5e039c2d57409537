"""Generated losses have the values of `jax.grad`, and the same flags whichever savings are on.

`test_against_torch.py` compares the flags with PyTorch's. These run where that is not installed, too.
"""

import pytest

from tests.autodiff.checking import check_program


# Seeds 47 and 83 use a leaf with slope zero in a branch where a shared buffer holds another's gradient.
@pytest.mark.sample(every=3)
@pytest.mark.parametrize("seed", [47, 83, *range(100, 104)])
def test_a_generated_loss_has_the_values_of_jax(seed):
    check_program(seed)
