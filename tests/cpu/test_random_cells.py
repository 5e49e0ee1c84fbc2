import pytest
from random_cells import random_cell

from gatework.testing import check_cell


@pytest.mark.parametrize("seed", range(12))
def test_a_random_cell_agrees_with_the_interpreter_and_finite_differences(seed):
    check_cell(*random_cell(seed), seed=seed)
