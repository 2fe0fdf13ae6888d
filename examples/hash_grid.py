"""A multiresolution hash grid, as in Instant NGP, that learns a picture with no backward kernel.

At each level, a point blends the features at the corners of its cell, which a hash finds in that
level's table. The derived gradient turns those reads into atomic sums, and also gives the slope in
the points. Needs `pip install optax`.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk

cu = jk.Module(r"""
// The level is the grid's slow axis, so the blocks that run together find one table in the cache.
template <int D>
__global__ void encode(const float* points, const float2* tables, const float* scales,
                       float2* features, size_t n, unsigned rows) {
  size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x, level = blockIdx.y;
  if (i >= n) return;
  const unsigned primes[] = {1, 2654435761, 805459861};
  unsigned cell[D];
  float within[D];
#pragma unroll
  for (int d = 0; d < D; ++d) {
    float place = points[i * D + d] * scales[level];
    cell[d] = int(floorf(place)), within[d] = place - floorf(place);
  }
  float2 sum = {0, 0};
#pragma unroll
  for (int corner = 0; corner < 1 << D; ++corner) {
    unsigned hash = 0;
    float weight = 1;
#pragma unroll
    for (int d = 0; d < D; ++d) {
      bool is_far = corner >> d & 1;
      hash ^= (cell[d] + is_far) * primes[d];
      weight *= is_far ? within[d] : 1 - within[d];
    }
    float2 row = tables[level * rows + (hash & (rows - 1))];
    sum.x += weight * row.x, sum.y += weight * row.y;
  }
  features[level * n + i] = sum;
}
""")

PRIMES = np.array([1, 2654435761, 805459861], np.uint32)

Encode = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Weights = dict[str, jax.Array]


def reference(points: jax.Array, tables: jax.Array, scales: jax.Array) -> jax.Array:
    def level(table: jax.Array, scale: jax.Array) -> jax.Array:
        place = points * scale
        cell = jnp.floor(place).astype(jnp.int32).astype(jnp.uint32)
        within = place - jnp.floor(place)
        total = jnp.zeros((len(points), 2), table.dtype)
        for corner in itertools.product((0, 1), repeat=points.shape[1]):
            row, weight = jnp.uint32(0), jnp.float32(1)
            for d, is_far in enumerate(corner):
                row ^= (cell[:, d] + is_far) * PRIMES[d]
                weight *= within[:, d] if is_far else 1 - within[:, d]
            total += weight[:, None] * table[row % len(table)]
        return total

    return jax.vmap(level, out_axes=1)(tables, scales)


def encode(points: jax.Array, tables: jax.Array, scales: jax.Array) -> jax.Array:
    """The features of points, as [n, levels, 2]. All arrays are float32.

    `points` is [n, 1 to 3] and `tables` is [levels, rows, 2], where `rows` is a power of two.
    `scales` gives the cells to a unit of length at each level.
    """
    if points.ndim != 2 or not 1 <= points.shape[1] <= 3:
        raise ValueError(f"points must be [n, 1 to 3], got {points.shape}.")
    (n, dimensions), levels = points.shape, scales.size
    rows = tables.shape[1] if tables.ndim == 3 else 0
    if tables.shape != (levels, rows, 2) or rows.bit_count() != 1:
        raise ValueError(f"tables must be [{levels}, a power of two, 2], got {tables.shape}.")
    launch = cu.encode[dimensions](threads=(n, levels), block=256)
    return launch(points, tables, scales, jk.out((levels, n, 2)), n, rows).swapaxes(0, 1)


def picture(points: jax.Array) -> jax.Array:
    """Rings that get finer towards the edge of the unit square."""
    return jnp.sin(60 * jnp.sum((points - 0.5) ** 2, axis=1))


def train(encode: Encode, steps: int = 100, batch: int = 256) -> jax.Array:
    """The loss at each step, on points that the model has not seen before."""
    random, optimizer = np.random.default_rng(0), optax.adam(2e-2)
    scales = jnp.array([4, 9, 20, 45], jnp.float32)
    weights = {
        "tables": jnp.asarray(random.normal(0, 0.01, (len(scales), 1024, 2)), jnp.float32),
        "first": jnp.asarray(random.normal(0, 0.4, (2 * len(scales), 16)), jnp.float32),
        "last": jnp.asarray(random.normal(0, 0.4, 16), jnp.float32),
    }

    def loss(weights: Weights, points: jax.Array) -> jax.Array:
        features = encode(points, weights["tables"], scales).reshape(batch, -1)
        shade = jnp.tanh(features @ weights["first"]) @ weights["last"]
        return jnp.mean((shade - picture(points)) ** 2)

    def step(carry: tuple, points: jax.Array) -> tuple[tuple, jax.Array]:
        weights, state = carry
        value, gradients = jax.value_and_grad(loss)(weights, points)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(weights, updates), state), value

    batches = jnp.asarray(random.random((steps, batch, 2), np.float32))
    return jax.lax.scan(step, (weights, optimizer.init(weights)), batches)[1]


def main() -> None:
    with jax.default_matmul_precision("float32"):  # Otherwise a GPU's rounding parts the two.
        ours, plain = np.asarray(train(encode)), np.asarray(train(reference))
    print("step   kernel  plain JAX")
    for index in range(0, len(ours), 11):
        print(f"{index:4} {ours[index]:8.5f} {plain[index]:10.5f}")
    np.testing.assert_allclose(ours, plain, rtol=1e-2)


if __name__ == "__main__":
    main()
