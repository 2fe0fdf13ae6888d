"""Random numbers in a kernel, from a JAX key: particles that heat shakes between two wells.

A launch is pure, so a kernel can keep no generator's state. It takes a key, as any JAX function
does, and hashes it with the index of each number. `jax.random.split` then makes the examples of a
`vmap` and the rounds of a `scan` independent. The hash here is JAX's default, so the kernel draws
what `jax.random.normal` does. A particle stays in a register for all its steps, and the gradient
along its path is derived.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
// Element i of jax.random.bits(key, shape): the 20 rounds of Threefry-2x32.
__device__ unsigned random_bits(uint2 key, size_t i) {
  const unsigned keys[] = {key.x, key.y, key.x ^ key.y ^ 0x1BD11BDA};
  const int turns[][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  unsigned a = unsigned(i >> 32) + key.x, b = unsigned(i) + key.y;
#pragma unroll
  for (int group = 1; group <= 5; ++group) {
#pragma unroll
    for (int turn : turns[1 - group % 2]) a += b, b = __funnelshift_l(b, b, turn) ^ a;
    a += keys[group % 3], b += keys[(group + 1) % 3] + group;
  }
  return a ^ b;
}

// Element i of jax.random.uniform(key, shape). The bits fill a float between 1 and 2.
__device__ float uniform(uint2 key, size_t i) {
  return __uint_as_float(random_bits(key, i) >> 9 | 0x3f800000) - 1;
}

// Element i of jax.random.normal(key, shape), up to rounding. The offset keeps clear of erfinv(-1).
__device__ float normal(uint2 key, size_t i) {
  return 1.41421356f * erfinvf(2 * uniform(key, i) - 0.99999994f);
}

__global__ void diffuse(const uint2* keys, const float* start, float kick, float dt, float* end,
                        size_t n, int steps) {
  size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float x = start[i];
  for (int t = 0; t < steps; ++t) x += dt * (x - x * x * x) + kick * normal(keys[t], i);
  end[i] = x;
}
""")

DT = 0.01


def reference(
    key: jax.Array, x: jax.Array, temperature: jax.typing.ArrayLike, steps: int, unroll: int = 1
) -> jax.Array:
    kick = jnp.sqrt(2 * DT * temperature)

    def step(x: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        return x + (DT * (x - x**3) + kick * jax.random.normal(key, x.shape, x.dtype)), None

    return jax.lax.scan(step, x, jax.random.split(key, steps), unroll=unroll)[0]


def diffuse(
    key: jax.Array, x: jax.Array, temperature: jax.typing.ArrayLike, steps: int
) -> jax.Array:
    """Where particles that start at the float32 `x` are after some steps. The wells are at ±1."""
    if jax.random.key_impl(key) != "threefry2x32":
        raise ValueError(f"The key must be of threefry2x32, got {jax.random.key_impl(key)}.")
    keys, kick = jax.random.split(key, steps), jnp.sqrt(2 * DT * temperature)
    return cu.diffuse(threads=x.size)(keys, x, kick, DT, jk.out(x), x.size, steps)


def main() -> None:
    start, temperatures = jnp.full(500, -1.0), jnp.array([0.1, 0.3, 1.0])

    def crossed(keys: jax.Array, temperature: jax.Array) -> jax.Array:
        def advance(x: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            x = diffuse(key, x, temperature, 50)
            return x, jnp.mean(x > 0)

        return jax.lax.scan(advance, start, keys)[1]

    key = jax.random.key(0)
    found, expected = diffuse(key, start, 0.3, 50), reference(key, start, 0.3, 50)
    np.testing.assert_allclose(found, expected, atol=1e-4)

    keys = jax.random.split(key, (len(temperatures), 6))  # one for each example and round
    shares = jax.jit(jax.vmap(crossed))(keys, temperatures)
    print("The share of particles in the other well, every 50 steps:")
    for temperature, row in zip(temperatures.tolist(), shares.tolist(), strict=True):
        print(f"  at temperature {temperature:.1f}:", *(f"{share:.2f}" for share in row))


if __name__ == "__main__":
    main()
