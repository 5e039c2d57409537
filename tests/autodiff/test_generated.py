"""Generated losses have the values of `jax.grad`, and the same flags whichever savings are on.

`test_against_torch.py` compares the flags with PyTorch's. These run where that is not installed, too.
"""

import pytest

from tests.autodiff.checking import check_program


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("seed", range(100, 112))
def test_a_generated_loss_has_the_values_of_jax(seed):
    check_program(seed)
