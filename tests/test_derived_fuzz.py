"""Random kernels have the values and derivatives of their twins in plain JAX."""

import pytest
from twins.program import Program

# In these, some lanes of a warp return before a barrier. Only a GPU runs them as real warps do.
DIVERGENT = [pytest.param(seed, marks=pytest.mark.gpu) for seed in (43, 102, 143, 151, 201)]


@pytest.mark.parametrize("seed", [*range(12), *DIVERGENT])
def test_a_random_kernel_has_the_derivatives_of_its_twin(seed):
    program = Program(seed)
    fault = program.fault()
    assert fault is None, f"{program}\n{fault}"
