"""Kernels for the tensor cores. Their inputs are small integers, so every sum is exact."""

import jax.numpy as jnp
import numpy as np

from .base import Out, integers, kernel


def small(rng, *shape, dtype):
    return integers(rng, *shape, low=-7, high=8).astype(dtype)


def product(a, b, dtype=np.float32):
    return (np.float64(a) @ np.float64(b) + 0.0).astype(dtype)


@kernel(
    r"""
#include <mma.h>
using namespace nvcuda::wmma;
template <int M, int N, int K, class Sum, class Element, class Layout, class T>
__device__ void multiply(const T* a, const T* b, int stride, Sum* c, layout_t layout) {
  fragment<matrix_a, M, N, K, Element, row_major> left;
  fragment<matrix_b, M, N, K, Element, Layout> right;
  fragment<accumulator, M, N, K, Sum> sum;
  fill_fragment(sum, Sum(0.f));
  load_matrix_sync(left, a, 32);
  load_matrix_sync(right, b, 32);
  mma_sync(sum, left, right, sum);
  for (int i = 0; i < sum.num_elements; ++i) sum.x[i] += Sum(1.f);
  store_matrix_sync(c, sum, stride, layout);
}
__global__ void wmma_shapes(const half* h, const __nv_bfloat16* b, const signed char* c,
                            const float* f, const double* d, float* square, float* tall,
                            half* wide, float* brain, int* whole, float* tensor, double* exact) {
  multiply<16, 16, 16, float, half, row_major>(h, h + 1024, 16, square, mem_row_major);
  multiply<32, 8, 16, float, half, col_major>(h, h + 1024, 32, tall, mem_col_major);
  multiply<8, 32, 16, half, half, row_major>(h, h + 1024, 32, wide, mem_row_major);
  multiply<16, 16, 16, float, __nv_bfloat16, col_major>(b, b + 1024, 16, brain, mem_row_major);
  multiply<16, 16, 16, int, signed char, row_major>(c, c + 1024, 16, whole, mem_row_major);
  multiply<16, 16, 8, float, precision::tf32, row_major>(f, f + 1024, 16, tensor, mem_row_major);
  multiply<8, 8, 4, double, double, col_major>(d, d + 1024, 8, exact, mem_row_major);
}""",
    grid=1,
    block=32,
)
def wmma_shapes(rng):
    a, b = both = small(rng, 2, 32, 32, dtype=np.int8)
    answers = [
        product(a[:16, :16], b[:16, :16]),
        product(a[:, :16], b.T[:16, :8]).T,
        product(a[:8, :16], b[:16], np.float16),
        product(a[:16, :16], b.T[:16, :16]),
        product(a[:16, :16], b[:16, :16], np.int32),
        product(a[:16, :8], b[:8, :16]),
        product(a[:8, :4], b.T[:4, :8], np.float64),
    ]
    dtypes = np.float16, jnp.bfloat16, np.int8, np.float32, np.float64
    return [*(both.astype(dtype) for dtype in dtypes), *(Out(answer + 1) for answer in answers)]


@kernel(
    r"""
__device__ unsigned near(const void* p) { return __cvta_generic_to_shared(p); }
__global__ void pipelined_mma(const void* a, const void* b, float* c) {
  __shared__ __align__(16) short left[2][16][16], right[2][16][8];
  int lane = threadIdx.x, row = lane % 16, part = lane / 16 * 8;
  auto fetch = [&](int k) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(near(&left[k % 2][row][part])),
                 "l"((const short*)a + row * 64 + 16 * k + part) : "memory");
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
                 :: "r"(near(&right[k % 2][row][part / 2])),
                 "l"((const short*)b + (16 * k + row) * 8 + part / 2) : "memory");
    asm volatile("cp.async.commit_group;");
  };
  float sum[4] = {};
  fetch(0);
  for (int k = 0; k < 4; ++k) {
    if (k < 3) fetch(k + 1); else asm volatile("cp.async.commit_group;");
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    unsigned u[4], v[2];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(u[0]), "=r"(u[1]), "=r"(u[2]), "=r"(u[3])
                 : "r"(near(&left[k % 2][row][part])));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(v[0]), "=r"(v[1]) : "r"(near(right[k % 2][row])));
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};" : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(u[0]), "r"(u[1]), "r"(u[2]), "r"(u[3]), "r"(v[0]), "r"(v[1]));
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i) c[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sum[i];
}""",
    grid=1,
    block=32,
)
def pipelined_mma(rng):
    a, b = small(rng, 16, 64, dtype=np.float16), small(rng, 64, 8, dtype=np.float16)
    return [a, b, Out(product(a, b))]


@kernel(
    r"""
__global__ void zero_filled_copy(const int* x, int* y, int n) {
  __shared__ __align__(16) int stage[128];
  int first = 4 * threadIdx.x, bytes = 4 * max(0, min(4, n - first));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;\n cp.async.wait_all;"
               :: "r"(unsigned(__cvta_generic_to_shared(stage + first))),
                  "l"(x + (bytes ? first : 0)), "r"(bytes) : "memory");
  __syncwarp();
  for (int i = threadIdx.x; i < 128; i += 32) y[i] = stage[127 - i];
}""",
    grid=1,
    block=32,
)
def zero_filled_copy(rng):
    x = integers(rng, 104)  # Whole copies: memcheck counts the bytes that are filled as read.
    return [x, Out(np.pad(x[:101], (0, 27))[::-1]), 101]
