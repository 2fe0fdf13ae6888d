"""Random kernels have the values and derivatives of their twins in plain JAX."""

import pytest
from twins.program import Program


@pytest.mark.parametrize("seed", range(12))
def test_a_random_kernel_has_the_derivatives_of_its_twin(seed):
    program = Program(seed)
    fault = program.fault()
    assert fault is None, f"{program}\n{fault}"
