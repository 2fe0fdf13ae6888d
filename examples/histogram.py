"""A histogram of integers in 256 bins, as fast as memory can deliver them.

Each block counts in shared memory and adds to the result once. `jnp.bincount` sends every value
to the same few words of global memory.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

BINS = 256
BLOCK = 1024

cu = jk.Module(
    r"""
__global__ void histogram(const int* values, size_t n, int* counts) {
  __shared__ int bins[BINS];
  for (int i = threadIdx.x; i < BINS; i += blockDim.x) bins[i] = 0;
  __syncthreads();

  // As unsigned, a negative value is too large, so one comparison rejects both.
  auto count = [&](unsigned value) { if (value < BINS) atomicAdd(&bins[value], 1); };
  size_t thread = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  for (size_t i = thread; i < n / 4; i += size_t(gridDim.x) * blockDim.x) {
    int4 four = reinterpret_cast<const int4*>(values)[i];
    count(four.x), count(four.y), count(four.z), count(four.w);
  }
  if (thread < n % 4) count(values[n - 1 - thread]);
  __syncthreads();

  for (int i = threadIdx.x; i < BINS; i += blockDim.x) atomicAdd(&counts[i], bins[i]);
}
""",
    defines={"BINS": BINS},
)


def reference(values: jax.Array) -> jax.Array:
    counts = jnp.zeros(BINS, jnp.int32)
    return counts.at[values.ravel()].add(1, mode="drop", wrap_negative_indices=False)


@jk.op(reference=reference)
def histogram(values: jax.Array) -> jax.Array:
    """How often each of 0 to 255 occurs in an int32 array. Other values are not counted."""
    blocks = min(-(-values.size // (4 * BLOCK)), 2 * jk.device().multiprocessors)
    return cu.histogram(blocks, BLOCK)(values, values.size, jk.out((BINS,), fill=0))


def main() -> None:
    images = jnp.asarray(np.random.default_rng(0).binomial(255, 0.3, (3, 75, 101)), jnp.int32)
    histogram.check(images[0])
    print("The commonest level of each image:", jax.vmap(histogram)(images).argmax(axis=1))


if __name__ == "__main__":
    main()
