"""Kernels built on CUB, cooperative groups and libcu++."""

import numpy as np

from .base import Out, integers, kernel, normal, zeroed


@kernel(
    r"""
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_store.cuh>
__global__ void cub_radix_sort(const float* x, float* sorted, int* order) {
  using Load = cub::BlockLoad<float, 64, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<float, 64, 4, int>;
  __shared__ union { Load::TempStorage load; Sort::TempStorage sort; } storage;
  float keys[4];
  int places[4], start = blockIdx.x * 256;
  Load(storage.load).Load(x + start, keys);
  for (int k = 0; k < 4; ++k) places[k] = 4 * threadIdx.x + k;
  __syncthreads();
  Sort(storage.sort).SortBlockedToStriped(keys, places);
  cub::StoreDirectStriped<64>(threadIdx.x, sorted + start, keys);
  cub::StoreDirectStriped<64>(threadIdx.x, order + start, places);
}""",
    grid=2,
    block=64,
)
def cub_radix_sort(rng):
    x = normal(rng, 2, 256)
    return [x, Out(np.sort(x)), Out(np.int32(np.argsort(x, kind="stable")))]


@kernel(
    r"""
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
__global__ void cub_sums(const int* x, int* raked, double* scanned, float* total, int* rows,
                         long long* tops) {
  using Raking = cub::BlockScan<int, 96>;
  using Scan = cub::BlockScan<double, 96, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::BlockReduce<float, 96>;
  using Row = cub::WarpReduce<int, 8>;
  using Top = cub::WarpScan<long long>;
  __shared__ struct {
    Raking::TempStorage raking; Scan::TempStorage scan; Reduce::TempStorage reduce;
    Row::TempStorage row[12]; Top::TempStorage top[3];
  } storage;
  int i = threadIdx.x;
  Raking(storage.raking).ExclusiveSum(x[i], raked[i]);
  Scan(storage.scan).InclusiveSum(double(x[i]), scanned[i]);
  float sum = Reduce(storage.reduce).Sum(float(x[i]), 90);
  if (i == 0) *total = sum;
  int row = Row(storage.row[i / 8]).Sum(x[i]);
  if (i % 8 == 0) rows[i / 8] = row;
  auto larger = [](long long a, long long b) { return a > b ? a : b; };
  Top(storage.top[i / 32]).InclusiveScan(x[i], tops[i], larger);
}""",
    grid=1,
    block=96,
)
def cub_sums(rng):
    x = integers(rng, 96)
    answers = [np.int32(x.cumsum() - x), np.float64(x.cumsum()), np.float32([x[:90].sum()])]
    answers += [
        x.reshape(-1, 8).sum(1, np.int32),
        np.maximum.accumulate(np.int64(x).reshape(3, 32), 1),
    ]
    return [x, *map(Out, answers)]


@kernel(
    r"""
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__global__ void thread_groups(const int* x, int* tops, int* scans, int* sums, int* halves) {
  __shared__ __align__(16) int stage[128];
  auto block = cg::this_thread_block();
  int i = cg::this_grid().thread_rank();
  cg::memcpy_async(block, stage, x + block.group_index().x * 128, sizeof stage);
  cg::wait(block);
  int v = stage[block.thread_rank()];
  auto warp = cg::tiled_partition<32>(block);
  tops[i] = cg::reduce(cg::tiled_partition<8>(warp), v, cg::greater<int>());
  scans[i] = cg::inclusive_scan(warp, v);
  sums[i] = cg::reduce(cg::labeled_partition(warp, v & 3), v, cg::plus<int>());
  halves[i] = cg::reduce(cg::tiled_partition<64>(block), v, cg::plus<int>());
}""",
    grid=2,
    block=128,
)
def thread_groups(rng):
    x = integers(rng, 8, 32)
    sums = [[row[row & 3 == v & 3].sum() for v in row] for row in x]
    answers = [
        x.reshape(-1, 8).max(1).repeat(8),
        x.cumsum(1),
        sums,
        x.reshape(4, 64).sum(1).repeat(64),
    ]
    return [x, *(Out(np.int32(answer)) for answer in answers)]


@kernel(
    r"""
#include <cuda/atomic>
#include <cuda/barrier>
__global__ void std_synchronisation(const int* x, int* neighbours, int* top, float* sum) {
  #pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  __shared__ __align__(16) int stage[64];
  int i = threadIdx.x;
  if (i == 0) init(&barrier, blockDim.x);
  __syncthreads();
  for (int round = 0; round < 3; ++round) {
    cuda::memcpy_async(stage + i, x + 64 * round + i, sizeof(int), barrier);
    barrier.arrive_and_wait();
    neighbours[64 * round + i] = stage[63 - i];
    auto token = barrier.arrive();
    cuda::atomic_ref<int, cuda::thread_scope_device>(*top).fetch_max(x[64 * round + i]);
    barrier.wait(cuda::std::move(token));
  }
  cuda::atomic_ref<float>(*sum).fetch_add(x[i], cuda::memory_order_relaxed);
}""",
    grid=1,
    block=64,
)
def std_synchronisation(rng):
    x = integers(rng, 3, 64)
    return [x, Out(x[:, ::-1]), zeroed(np.int32([x.max()])), zeroed(np.float32([x[0].sum()]))]


@kernel(
    r"""
#include <cuda/std/array>
#include <cuda/std/complex>
using Complex = cuda::std::complex<float>;
__global__ void std_complex(const Complex* z, Complex* y) {
  cuda::std::array<Complex, 3> coefficients{Complex(1, 2), Complex(0, -1), Complex(3, 0)};
  Complex v = z[threadIdx.x], sum = 0;
  for (Complex c : coefficients) sum = sum * v + c;
  y[threadIdx.x] = sum / (abs(v) + Complex(1, 1)) + exp(v) * sqrt(conj(v));
}""",
    grid=1,
    block=50,
    tolerance=1e-5,
    approximate=True,
)
def std_complex(rng):
    z = normal(rng, 100).view(np.complex64)
    v = np.complex128(z)
    y = np.polyval([1 + 2j, -1j, 3], v) / (abs(v) + 1 + 1j) + np.exp(v) * np.sqrt(v.conj())
    return [z, Out(np.complex64(y))]
