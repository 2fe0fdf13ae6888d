"""A CUDA kernel under jit, vmap and grad: on the GPU if there is one, and else on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
template <class T>
__global__ void scale(const T* x, T a, T* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i];
}
""")


def scale(x: jax.Array, a: jax.Array) -> jax.Array:
    return cu.scale(threads=x.size)(x, a, jk.out(x), x.size)


def main() -> None:
    xs = jnp.arange(12.0).reshape(3, 4)
    coefficients = jnp.array([0.5, 2.0, -1.0])
    print(f"Running on {jax.devices()[0].device_kind}, compiled for {jk.device().arch}")

    values = jax.jit(jax.vmap(scale))(xs, coefficients)
    np.testing.assert_array_equal(values, xs * coefficients[:, None])
    print(f"jit(vmap(scale)):\n{values}")

    gradients = jax.jit(jax.vmap(jax.grad(lambda x, a: scale(x, a).sum())))(xs, coefficients)
    np.testing.assert_array_equal(gradients, jnp.ones_like(xs) * coefficients[:, None])
    print(f"jit(vmap(grad(scale))):\n{gradients}")


if __name__ == "__main__":
    main()
