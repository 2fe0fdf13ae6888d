"""Under vmap, the examples add to one derived gradient of an input that they share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derived_support import assert_close, jit
from support import gpu_launches, normal

import jaxkern as jk

cu = jk.Module(r"""
__global__ void dense(const float* x, const float* w, const float* b, float* y) {
  int n = blockDim.x, j = threadIdx.x;
  float sum = b[j];
  for (int k = 0; k < n; ++k) sum += x[k] * w[k * n + j];
  y[j] = tanhf(sum);
}
__global__ void scale(const float* x, const float* w, float* y) { *y = *x * *w; }
__global__ void decay(const int* steps, const float* w, float* y) {
  float s = 1;
  for (int k = 0; k < *steps; ++k) s = sinf(s * *w);
  *y = s;
}""")


def dense(x, w, b):
    return cu.dense(1, x.size)(x, w, b, jk.out(x))


def plain(x, w, b):
    return jnp.tanh((x[:, None] * w).sum(0) + b)


def scale(x, w):
    return cu.scale(1, 1)(x, w, jk.out(x))


def gradient_of(f):
    return jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1, 2))


def test_a_shared_weight_has_one_gradient_however_many_the_examples():
    w, b, xs = normal(128, 128), normal(128), normal(1024, 128)
    gradient = jax.grad(lambda w, xs: jax.vmap(dense, (0, None, None))(xs, w, b).sum())
    memory = jax.jit(gradient).lower(w, xs).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 2 * (w.nbytes + xs.nbytes) < len(xs) * w.nbytes / 50


def test_no_example_s_part_of_a_shared_gradient_is_lost(both_plans):
    """Whole numbers sum exactly. The interpreter runs so long a batch on several threads."""
    w, b, xs = jnp.zeros((32, 32)), jnp.zeros(32), np.float32(np.arange(4000 * 32) % 7)
    xs = xs.reshape(-1, 32)
    gradient = jit(jax.grad(lambda w: jax.vmap(dense, (0, None, None))(xs, w, b).sum()))
    for _ in range(3):
        np.testing.assert_array_equal(gradient(w), np.tile(xs.sum(0)[:, None], 32))


def test_weights_may_be_shared_along_different_axes(both_plans):
    def nested(f):
        inner = jax.vmap(f, (0, None, 0))
        return gradient_of(jax.vmap(jax.vmap(inner, (0, 0, None)), (0, None, None)))

    args = normal(2, 3, 5, 3), normal(3, 3, 3), normal(5, 3)
    assert_close(jit(nested(dense))(*args), jit(nested(plain))(*args))


def test_a_summed_gradient_can_be_mapped_and_differentiated():
    def observe(f):
        gradient = gradient_of(jax.vmap(f, (0, None, None)))

        def run(xs, w, b):
            each = jax.vmap(gradient, (0, None, None))(xs, w, b)
            pushed = jax.jvp(lambda w: gradient(xs[0], w, b), (w,), (w,))[1]
            return each, pushed, jax.grad(lambda b: (gradient(xs[0], w, b)[1] ** 2).sum())(b)

        return jit(run)(normal(2, 4, 3), normal(3, 3), normal(3))

    assert_close(observe(dense), observe(plain), 1e-4)


@pytest.mark.parametrize("count", [3 * 2**14, 2**17 + 29])  # The second is a prime.
def test_a_sum_over_many_examples_stays_accurate_in_one_launch(count):
    xs = np.full(count, 0.1, np.float32)  # In one float32, these would be 0.04% off and more.
    pull_back = jax.jit(jax.grad(lambda w, xs: jax.vmap(scale, (0, None))(xs, w).sum()))
    launches, found = gpu_launches(pull_back, jnp.ones(1), xs)
    assert launches == 1
    np.testing.assert_allclose(found, count * 0.1, rtol=1e-4)


def test_a_symbolic_batch_has_one_gradient_too():
    def gradient(f):
        return jax.jit(jax.grad(lambda w, xs: jax.vmap(f, (0, None, None))(xs, w, b).sum()))

    w, b, xs = normal(40, 40) / 8, normal(40), normal(64, 40)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 40"), np.float32)
    exported = jax.export.export(gradient(dense), disabled_checks=jk.export_checks())(w, rows)
    compiled = jax.jit(exported.call).lower(w, xs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(xs) * w.nbytes / 8
    assert_close(compiled(w, xs), gradient(plain)(w, xs), 1e-4)


def test_a_tape_that_overflows_in_one_example_spoils_the_shared_gradient():
    def total(w, steps):
        return jax.vmap(lambda n: cu.decay(1, 1, tape=16)(n, w, jk.out(w)))(steps).sum()

    gradient = jit(jax.grad(total))
    assert np.isfinite(gradient(jnp.ones(1), np.int32([[1], [2], [1]]))).all()
    assert np.isnan(gradient(jnp.ones(1), np.int32([[1], [200], [1]]))).all()
