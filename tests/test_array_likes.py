"""A launch takes what jax.numpy takes: any object with `__jax_array__`, such as a Flax Param."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

cu = jk.Module(r"""
__constant__ float offset[2];
template <class T> struct Scaled { const T* x; float scale; int bits : 4; };
template <class T>
__global__ void mix(const T* x, float a, Scaled<T> s, float2 v, T* y, T* z) {
  int i = threadIdx.x;
  y[i] += a * x[i] + s.scale * s.x[i] + s.bits + v.y + offset[i];
  z[i] += 1;
}
template <class T> struct Boxed { const T* value; };
template <class T> __global__ void unbox(Boxed<T> box, float* y) { *y = box.value[1]; }
__global__ void first(float* x, float* y) { *y = *x; }
""")
X = np.float32([1, 2])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Param:
    value: object

    def __jax_array__(self):
        return self.value


def mix(wrap, x, a):
    scaled = {"x": wrap(x), "scale": wrap(a), "bits": wrap(3)}
    launch = cu.mix(1, 2, symbols={"offset": wrap(x)})
    y = jk.out(wrap(x), fill=wrap(x))
    return sum(launch(wrap(x), wrap(a), scaled, (0, wrap(a)), y, jk.inout(wrap(x))))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_wrapped_array_goes_wherever_an_array_does(transform):
    for x in jnp.asarray(X), jnp.asarray(3 * X):  # A repeated call sees the new value.
        got = transform(lambda x, a: mix(Param, x, a))(x, jnp.float32(2))
        np.testing.assert_array_equal(got, 7 * x + 6)
    assert cu.first(1, 1)(jk.const(Param(X)), jk.out(())) == 1
    assert cu.first(1, 1)(jk.const(np.float32(3)), jk.out(())) == 3


def test_a_gradient_reaches_the_wrapper():
    gradient = jax.grad(lambda p: cu.first(1, 1)(jk.const(p), jk.out(())))(Param(jnp.asarray(X)))
    assert gradient.value.tolist() == [1, 0]


def test_a_wrapper_with_the_fields_of_a_struct_fills_them():
    assert cu.unbox(1, 1)(Param(X), jk.out(())) == 2


def test_a_wrapped_array_is_checked_as_any_other():
    with pytest.raises(jk.ArgumentError, match=r"points to float, but got int32\[2\]"):
        cu.first(1, 1)(jk.const(Param(jnp.arange(2))), jk.out(()))
    with pytest.raises(jk.ArgumentError, match="is not const"):
        cu.first(1, 1)(Param(X), jk.out(()))
