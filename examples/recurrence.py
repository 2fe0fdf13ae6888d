"""The gated linear recurrence `h[t] = a[t] * h[t - 1] + b[t]`, with its backward pass.

One thread walks each channel through time, so every array crosses the memory bus once.
`lax.associative_scan` makes several passes, and `lax.scan` a launch for every step. The kernel
needs tens of thousands of channels, over the whole batch, to fill a GPU.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
// A thread loads kChunk steps before it uses one, to keep enough loads in flight.
// Threads share nothing. The barriers only keep a block at one step, which memory serves faster.
__global__ void forward(const float* a, const float* b, float* h,
                        size_t batch, int steps, size_t width) {
  constexpr int kChunk = 16;
  size_t channel = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  size_t i = channel / width * steps * width + channel % width;
  float state = 0;
  for (int left = steps; left > 0; left -= kChunk, i += kChunk * width) {
    __syncthreads();
    if (channel >= batch * width) continue;
    float as[kChunk], bs[kChunk];
#pragma unroll
    for (int k = 0; k < kChunk; ++k)
      if (k < left) as[k] = a[i + k * width], bs[k] = b[i + k * width];
#pragma unroll
    for (int k = 0; k < kChunk; ++k)
      if (k < left) h[i + k * width] = state = as[k] * state + bs[k];
  }
}

// The same walk from the last step to the first. `carry` is what later steps add to dh.
__global__ void backward(const float* a, const float* h, const float* dh, float* da, float* db,
                         size_t batch, int steps, size_t width) {
  constexpr int kChunk = 8;  // Each step loads three arrays.
  size_t channel = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  size_t i = (channel / width * steps + steps - 1) * width + channel % width;
  float carry = 0;
  for (int left = steps; left > 0; left -= kChunk, i -= kChunk * width) {
    __syncthreads();
    if (channel >= batch * width) continue;
    float as[kChunk], dhs[kChunk], before[kChunk];
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      if (k < left) as[k] = a[i - k * width], dhs[k] = dh[i - k * width];
      before[k] = k + 1 < left ? h[i - (k + 1) * width] : 0;
    }
#pragma unroll
    for (int k = 0; k < kChunk; ++k)
      if (k < left) {
        float total = carry + dhs[k];
        da[i - k * width] = total * before[k];
        db[i - k * width] = total;
        carry = total * as[k];
      }
  }
}
""")

BLOCK = 512


def reference(a: jax.Array, b: jax.Array) -> jax.Array:
    def step(h: jax.Array, ab: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h = ab[0] * h + ab[1]
        return h, h

    start = jnp.zeros_like(b.sum(axis=1))
    return jax.lax.scan(step, start, (a.swapaxes(0, 1), b.swapaxes(0, 1)))[1].swapaxes(0, 1)


@jk.op(batch_argnames=("a", "b"), reference=reference)
def recurrence(a: jax.Array, b: jax.Array) -> jax.Array:
    """All states, starting from zero. The arrays are float32[batch, steps, width]."""
    if a.ndim != 3 or a.shape != b.shape:
        raise ValueError(f"a and b must both be [batch, steps, width], got {a.shape}, {b.shape}.")
    batch, _, width = a.shape
    return cu.forward(threads=batch * width, block=BLOCK)(a, b, jk.out(b), *a.shape)


def forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    h = recurrence(a, b)
    return h, (a, h)


def backward(saved: tuple[jax.Array, jax.Array], dh: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, h = saved
    batch, _, width = a.shape
    return cu.backward(threads=batch * width, block=BLOCK)(a, h, dh, jk.out(a), jk.out(h), *a.shape)


recurrence.defvjp(forward, backward)


def main() -> None:
    a, b = np.random.default_rng(0).random((2, 4, 100, 48), np.float32)
    recurrence.check(a, b)
    loss, da = jax.jit(jax.value_and_grad(lambda a: jnp.mean(recurrence(a, b) ** 2)))(a)
    print(f"Loss {loss:.4f}, with a gradient of norm {np.linalg.norm(da):.4f} in the gates")


if __name__ == "__main__":
    main()
