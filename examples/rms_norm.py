"""RMS norm in bfloat16 with arithmetic in float32, and its backward pass.

A block holds a row in its registers, so each pass reads the arrays once. XLA does as well going
forward. Going backward it reads them again for the gradient of the weight. For rows of a few
hundred numbers or fewer a block has too little to do, and XLA is faster.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
#include <cuda_bf16.h>

// A row is WIDTH numbers, which move in packs of PACK. Each of BLOCK threads holds kHeld packs.
struct alignas(2 * PACK) Pack { __nv_bfloat16 at[PACK]; };
constexpr int kPacks = WIDTH / PACK, kHeld = (kPacks + BLOCK - 1) / BLOCK;

// Calls f(k, i) for this thread's k-th pack, which is pack i of the row.
template <class F>
__device__ void for_packs(F f) {
#pragma unroll 8
  for (int k = 0; k < kHeld; ++k)
    if (int i = k * BLOCK + threadIdx.x; kPacks % BLOCK == 0 || i < kPacks) f(k, i);
}

// Gives every thread the mean over the row, from each thread's sum.
__device__ float row_mean(float sum) {
  __shared__ float of_warp[BLOCK / 32];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (float part : of_warp) sum += part;
  __syncthreads();
  return sum * (1.f / WIDTH);
}

__global__ __launch_bounds__(BLOCK)
void forward(const Pack* x, const Pack* weight, float eps, Pack* y) {
  size_t start = size_t(blockIdx.x) * kPacks;
  Pack xs[kHeld];
  float squares = 0;
  for_packs([&](int k, int i) { xs[k] = x[start + i]; });
  for_packs([&](int k, int) { for (float v : xs[k].at) squares += v * v; });
  float scale = rsqrtf(row_mean(squares) + eps);
  for_packs([&](int k, int i) {
    Pack w = weight[i], out;
    for (int j = 0; j < PACK; ++j) out.at[j] = float(xs[k].at[j]) * scale * float(w.at[j]);
    y[start + i] = out;
  });
}

// A block takes many rows, and writes their share of the weight's gradient to its row of `dw`.
__global__ __launch_bounds__(BLOCK, RESIDENT)
void backward(const Pack* x, const Pack* weight, const Pack* dy, float eps, size_t rows,
              Pack* dx, float* dw) {
  Pack xs[kHeld], ws[kHeld], dys[kHeld];
  float dws[kHeld][PACK] = {};
  for_packs([&](int k, int i) { ws[k] = weight[i]; });
  for (size_t row = blockIdx.x; row < rows; row += gridDim.x) {
    float squares = 0, dot = 0;
    for_packs([&](int k, int i) { xs[k] = x[row * kPacks + i], dys[k] = dy[row * kPacks + i]; });
    for_packs([&](int k, int) {
      for (int j = 0; j < PACK; ++j) {
        float v = xs[k].at[j], g = dys[k].at[j], w = ws[k].at[j];
        squares += v * v, dot += v * g * w;
      }
    });
    float scale = rsqrtf(row_mean(squares) + eps), along = row_mean(dot) * scale;
    for_packs([&](int k, int i) {
      Pack out;
      for (int j = 0; j < PACK; ++j) {
        float unit = float(xs[k].at[j]) * scale, g = dys[k].at[j], w = ws[k].at[j];
        out.at[j] = (g * w - unit * along) * scale;
        dws[k][j] += g * unit;
      }
      dx[row * kPacks + i] = out;
    });
  }
  for_packs([&](int k, int i) {
    for (int j = 0; j < PACK; ++j) dw[size_t(blockIdx.x) * WIDTH + i * PACK + j] = dws[k][j];
  });
}
""")


def specialise(width: int, held: int) -> tuple[jk.Module, int, int]:
    """Kernels that hold about `held` packs a thread, their block, and blocks a multiprocessor."""
    pack = math.gcd(width, 8)
    block = 32 * min(math.ceil(width / (32 * held * pack)), 32)
    resident = max(768 // max(block, 64), 1)  # Leaves a thread the 80 registers that it needs.
    return cu.define(WIDTH=width, PACK=pack, BLOCK=block, RESIDENT=resident), block, resident


def reference(x: jax.Array, weight: jax.Array, eps: float = 1e-6) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight.astype(jnp.float32)).astype(x.dtype)


@jk.op(static_argnames="eps", reference=reference)
def rms_norm(x: jax.Array, weight: jax.Array, eps: float = 1e-6) -> jax.Array:
    """Scales bfloat16[..., width] to a root mean square of 1 along its last axis, then weights."""
    # A pointer to a struct takes any dtype, so the launch cannot check these.
    if not x.dtype == weight.dtype == jnp.bfloat16 or weight.shape != (x.shape[-1],):
        got = " and ".join(f"{array.dtype}{list(array.shape)}" for array in (x, weight))
        raise ValueError(f"x and weight must be bfloat16[..., width] and [width], got {got}.")
    if not x.size:
        return x
    kernels, block, _ = specialise(weight.size, held=4)
    return kernels.forward(x.size // weight.size, block)(x, weight, eps, jk.out(x))


def backward(saved: tuple[jax.Array, ...], dy: jax.Array, eps: float) -> tuple[jax.Array, ...]:
    x, weight = saved
    if not x.size:
        return dy, jnp.zeros_like(weight)
    kernels, block, resident = specialise(weight.size, held=2)
    rows = x.size // weight.size
    blocks = min(rows, resident * jk.device().multiprocessors)
    shares = jk.out((blocks, weight.size))
    dx, dw = kernels.backward(blocks, block)(x, weight, dy, eps, rows, jk.out(x), shares)
    return dx, dw.sum(axis=0).astype(weight.dtype)


rms_norm.defvjp(lambda x, weight, eps: (rms_norm(x, weight, eps), (x, weight)), backward)


def main() -> None:
    x = jnp.asarray(np.random.default_rng(0).normal(0, 5, (4, 10, 768)), jnp.bfloat16)
    weight = jnp.asarray(np.linspace(0.5, 1.5, 768), jnp.bfloat16)
    rms_norm.check(x, weight)
    print("The first values of a row:", rms_norm(x, weight)[0, 0, :4])


if __name__ == "__main__":
    main()
