"""JAX's profiler and its debugging switches name the kernel, whatever kind of call runs it."""

import contextlib
import re

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.fft import Load

cu = jk.Module(r"""
__global__ void root(const float* x, float* y) { y[threadIdx.x] = sqrtf(x[threadIdx.x]); }
__device__ float halve(float x) { return logf(x) / 2; }
__device__ float window(size_t i, const float* x) { return logf(x[i]); }
""")
halve = jk.elementwise(cu.halve)
X = np.arange(1, 9, dtype=np.float32)


def root(x):
    return cu.root(1, 8)(x, jk.out(x))


def spectrum(x):
    return jk.fft.rfft(Load(cu.window, x))


def test_a_profile_has_the_name_of_each_kernel():
    """Its events take the names of XLA's instructions, and its tables their `op_name`."""
    step = jax.jit(lambda x: (jax.grad(lambda x: halve(root(x)).sum())(x), spectrum(x)))
    pattern = r'%(\w+)\S* = .*custom_call_target="jaxkern.*op_name="(.*?)"'
    calls = dict(re.findall(pattern, step.lower(X).compile().as_text()))
    fft = "window" if jax.default_backend() == "cpu" else "jk_fft_rfft_load_window"
    assert calls.keys() == {"root", "root_reverse", "jaxkern_halve_seeded", fft}
    assert all(name in op_name for name, op_name in calls.items())
    assert "transpose(" in calls["root_reverse"]


@pytest.mark.parametrize("context", [contextlib.nullcontext, jax.disable_jit])
@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (halve, r"jk.elementwise\(.*halve\), in `value`"),
        (jax.jit(spectrum), r"jk.fft.rfft\(load=window\)"),
    ],
    ids=["elementwise", "fft"],
)
def test_debug_nans_names_the_function_that_made_one(function, culprit, context):
    expected = function(X)
    with context(), jax.debug_nans(True):
        np.testing.assert_allclose(function(X), expected, atol=1e-5)
        with pytest.raises(FloatingPointError, match=culprit):
            function(-X)
