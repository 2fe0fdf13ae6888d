"""Farthest-point sampling, written for one cloud. `jax.vmap` makes a batch one launch.

Each choice depends on the last, so `lax.scan` needs launches for every sample. Here one block
keeps the cloud in its registers and makes all the choices. It needs compute capability 8.0.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

BLOCK = 512
HELD = 16  # Points in the registers of each thread. Those of a larger cloud stay in memory.

cu = jk.Module(
    r"""
struct Candidate { float distance; int index; };

// The farthest candidate of a warp, and of equals the first, as argmax has it.
__device__ Candidate farthest_in_warp(Candidate c) {
  int bits = __float_as_int(c.distance);  // Distances are ordered as their bits are.
  int most = __reduce_max_sync(~0u, bits);
  return {__int_as_float(most), __reduce_min_sync(~0u, bits == most ? c.index : 0x7fffffff)};
}

__device__ float squared_distance(float3 p, float3 q) {
  float x = p.x - q.x, y = p.y - q.y, z = p.z - q.z;
  return x * x + y * y + z * z;
}

__global__ __launch_bounds__(BLOCK)
void sample(const float3* __restrict__ points, int n, int count, int* chosen, float* overflow) {
  float3 held[HELD];
  float nearest[HELD];  // From each point to the samples so far; -1 past the end of the cloud.
#pragma unroll
  for (int k = 0; k < HELD; ++k) {
    int i = k * BLOCK + threadIdx.x;
    held[k] = points[min(i, n - 1)];
    nearest[k] = i < n ? INFINITY : -1;
  }

  // Rounds alternate between two rows, so that one barrier a round is enough.
  __shared__ Candidate of_warp[2][BLOCK / 32];
  int last = 0;
  for (int round = 0; round < count; ++round) {
    if (threadIdx.x == 0) chosen[round] = last;
    float3 newest = points[last];
    Candidate best = {-1, 0};
    auto visit = [&](int i, float3 point, float& distance) {
      distance = fminf(distance, squared_distance(point, newest));
      if (distance > best.distance) best = {distance, i};
    };
#pragma unroll
    for (int k = 0; k < HELD; ++k) visit(k * BLOCK + threadIdx.x, held[k], nearest[k]);
    for (int i = HELD * BLOCK + threadIdx.x; i < n; i += BLOCK)
      visit(i, points[i], overflow[i - HELD * BLOCK]);

    best = farthest_in_warp(best);
    if (threadIdx.x % 32 == 0) of_warp[round % 2][threadIdx.x / 32] = best;
    __syncthreads();
    last = farthest_in_warp(of_warp[round % 2][threadIdx.x % (BLOCK / 32)]).index;
  }
}
""",
    defines={"BLOCK": BLOCK, "HELD": HELD},
)


def reference(points: jax.Array, count: int) -> jax.Array:
    def choose(nearest: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        index = jnp.argmax(nearest).astype(jnp.int32)
        return jnp.fmin(nearest, jnp.sum((points - points[index]) ** 2, axis=1)), index

    return jax.lax.scan(choose, jnp.full_like(points[:, 0], jnp.inf), length=count)[1]


@jk.op(static_argnames="count", reference=reference)
def farthest_points(points: jax.Array, count: int) -> jax.Array:
    """Indices into float32[n, 3]: first 0, then always the point farthest from those chosen."""
    if points.shape[1:] != (3,) or (count and not points.size):
        raise ValueError(f"points must be [n, 3], with n > 0, but are {points.shape}.")
    n = len(points)
    overflow = jk.scratch((max(n - HELD * BLOCK, 0),), fill=jnp.inf)
    return cu.sample(1, BLOCK)(points, n, count, jk.out((count,)), overflow)


def main() -> None:
    clouds = np.random.default_rng(0).standard_normal((3, 1000, 3), np.float32)
    farthest_points.check(clouds[0], count=8)
    print(f"Samples of three clouds:\n{jax.vmap(lambda cloud: farthest_points(cloud, 8))(clouds)}")


if __name__ == "__main__":
    main()
