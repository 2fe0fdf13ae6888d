"""Compares a launch that has no rule with the same function in plain JAX."""

import jax
import numpy as np


def jit(function, **settings):
    """For the CPU, XLA would spend longer on optimising a test's function than all else takes."""
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options, **settings)


def like(tree, seed):
    """Random numbers with the shapes and dtypes of `tree`."""
    rng = np.random.default_rng(seed)

    def draw(x):
        real, imaginary = rng.uniform(-1, 1, (2, *x.shape))
        return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real).astype(x.dtype)

    return jax.tree.map(draw, tree)


def assert_close(found, wanted, tolerance=2e-5):
    def compare(path, a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        a, b = (np.asarray(x).astype(complex if x.dtype.kind == "c" else float) for x in (a, b))
        assert np.isfinite(b).all(), path
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(compare, found, wanted)


def both_modes(function, *args):
    """The value, and its derivatives along random directions."""

    def observe(*args):
        value, pull_back = jax.vjp(function, *args)
        pushed = jax.jvp(function, args, like(args, 1))[1]
        return {"value": value, "jvp": pushed, "vjp": pull_back(like(value, 2))}

    return jit(observe)(*args)


def assert_same_derivatives(launch, plain, *args, tolerance=2e-5):
    assert_close(both_modes(launch, *args), both_modes(plain, *args), tolerance)
