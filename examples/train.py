"""Trains a model whose RMS norm is a CUDA kernel, data-parallel over an automatic mesh.

There is no backward kernel, no rule and no `shard_map`: the gradient is derived from the kernel,
and XLA gives each device its rows of the batch. The same model with a plain JAX norm is trained
beside it. Needs `pip install optax`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk

cu = jk.Module(r"""
// One warp normalises one example.
__global__ void rms_norm(const float* x, const float* gain, float* y, int width) {
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += 32) sum += x[i] * x[i];
  for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  float scale = rsqrtf(sum / width + 1e-6f);
  for (int i = threadIdx.x; i < width; i += 32) y[i] = x[i] * scale * gain[i];
}
""")

Norm = Callable[[jax.Array, jax.Array], jax.Array]
Weights = dict[str, jax.Array]


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    return cu.rms_norm(1, 32)(x, gain, jk.out(x), x.size)


def plain_rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x) + 1e-6) * gain


def initial_weights(width: int = 48) -> Weights:
    random = np.random.default_rng(1)
    return {
        "first": jnp.asarray(random.normal(0, 0.5, (4, width)), jnp.float32),
        "bias": jnp.asarray(random.normal(0, 0.5, width), jnp.float32),
        "gain": jnp.ones(width),
        "last": jnp.zeros(width),
    }


def predict(norm: Norm, weights: Weights, x: jax.Array) -> jax.Array:
    """The model, for one example."""
    hidden = norm(x @ weights["first"] + weights["bias"], weights["gain"])
    return jax.nn.gelu(hidden) @ weights["last"]


def data_mesh() -> jax.sharding.Mesh:
    return jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))


def batches(mesh: jax.sharding.Mesh, steps: int) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Inputs and targets, with their rows split over the devices."""
    random, rows = np.random.default_rng(0), jax.NamedSharding(mesh, jax.P("data"))
    for _ in range(steps):
        x = random.standard_normal((16 * mesh.size, 4), dtype=np.float32)
        yield jax.device_put((x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2]), rows)


def make_step(norm: Norm, optimizer: optax.GradientTransformation) -> Any:
    def loss(weights: Weights, x: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.mean((jax.vmap(lambda row: predict(norm, weights, row))(x) - target) ** 2)

    @jax.jit
    def step(weights: Weights, state: optax.OptState, x: jax.Array, target: jax.Array) -> tuple:
        value, gradients = jax.value_and_grad(loss)(weights, x, target)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    return step


def train(norm: Norm, steps: int = 100) -> np.ndarray:
    """The loss at each step."""
    mesh, optimizer, weights = data_mesh(), optax.adam(2e-2), initial_weights()
    everywhere = jax.NamedSharding(mesh, jax.P())
    weights, state = jax.device_put((weights, optimizer.init(weights)), everywhere)
    step, losses = make_step(norm, optimizer), []
    for x, target in batches(mesh, steps):
        weights, state, loss = step(weights, state, x, target)
        losses.append(float(loss))
    return np.array(losses)


def main() -> None:
    with jax.default_matmul_precision("float32"):  # Otherwise a GPU's rounding parts the two.
        ours, plain = train(rms_norm), train(plain_rms_norm)
    print(f"{jax.device_count()} x {jax.default_backend()}\nstep   kernel  plain JAX")
    for index in range(0, len(ours), 10):
        print(f"{index:4} {ours[index]:8.5f} {plain[index]:10.5f}")
    np.testing.assert_allclose(ours, plain, rtol=1e-3)


if __name__ == "__main__":
    main()
