"""Gradients that many threads add to are right for any warp, and any length of the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derived_support import assert_close, jit, like
from support import normal

import jaxkern as jk

cu = jk.Module(r"""
#define THREAD (threadIdx.y * blockDim.x + threadIdx.x)

// The threads that are not `live` return, and the others all read q[j] and w[order[j]].
template <class Point, class T>
__global__ void pairs(const T* x, const Point* q, const T* w, const int* order, const int* live,
                      T* y, int n) {
  if (live && !live[THREAD]) return;
  T sum = 0;
  for (int j = 0; j < n; ++j) {
    Point b = q[j];
    sum += w[order[j]] * b.y / (1 + (x[THREAD] - b.x) * (x[THREAD] - b.x));
  }
  y[THREAD] = sum;
}

// All threads read a shared tile, perhaps each up to its own end, and need a tape.
__global__ void tiles(const float* x, const float* q, const int* ends, float* y, int n) {
  __shared__ float tile[64];
  float sum = 0;
  for (int start = 0; start < n; start += 64) {
    tile[threadIdx.x] = q[start + threadIdx.x];
    __syncthreads();
    for (int j = 0; j < (ends ? ends[threadIdx.x] : 43); ++j)
      sum = tile[j] * sum + x[threadIdx.x];
    __syncthreads();
  }
  y[threadIdx.x] = sum;
}

__global__ void spread(const float* x, const float* w, const int* starts, const int* to, float* y,
                       int rows) {
  float gain = x[rows];
  for (int row = threadIdx.y; row < rows; row += blockDim.y) {
    int k = starts[row] + threadIdx.x;
    for (; k < starts[row + 1]; k += blockDim.x) atomicAdd(&y[to[k]], gain * x[row] * w[k] * w[k]);
    if (k % 2) atomicAdd(y, x[row]);
  }
}""")


def gradient(function):
    def pulled(*args):
        value, pull_back = jax.vjp(function, *args)
        return pull_back(like(value, 2))

    return pulled


def assert_same_gradients(launch, plain, *args):
    assert_close(*(jit(gradient(f))(*args) for f in (launch, plain)), 1e-4)


def pairs(block, n, live=None, point="float4", dtype=np.float32):
    """The launch, the same in plain JAX, and their arguments."""
    order, threads = np.arange(n, dtype=np.int32) * 5 % 7, int(np.prod(block))

    def launch(x, q, w):
        kernel = cu.pairs[point, dtype](1, block)
        return kernel(x, q, w, order, live, jk.out(x, fill=0), n)

    def plain(x, q, w):
        y = (w[order] * q[:, 1] / (1 + (x[:, None] - q[:, 0]) ** 2)).sum(1)
        return y if live is None else y * live.astype(dtype)

    shapes = (threads,), (n, int(point[-1])), (7,)
    return launch, plain, *like([np.empty(shape, dtype) for shape in shapes], 0)


@pytest.mark.parametrize(("block", "n"), [(64, 17), (40, 24), ((12, 7), 21), ((32, 2), 18)])
def test_what_all_threads_read_gets_the_sum_from_whole_and_short_warps(block, n):
    assert_same_gradients(*pairs(block, n, point="float2" if n % 3 else "float4"))


def test_doubles_that_all_threads_read_get_their_sums(x64):
    assert_same_gradients(*pairs(32, 19, point="double2", dtype=np.float64))


def test_threads_that_have_returned_add_nothing():
    thread = np.arange(128)
    live = (thread < 32) | ((thread < 64) & (thread % 3 > 0)) | (thread == 100)
    assert_same_gradients(*pairs(128, 19, np.int32(live)))


@pytest.mark.parametrize("block", [16, 32])
def test_examples_that_share_a_real_block_keep_their_sums_apart(block, both_plans):
    launch, plain, *args = pairs(block, 19)
    x, q = (normal(5, *each.shape) for each in args[:2])
    assert_same_gradients(*(jax.vmap(f, (0, 0, None)) for f in (launch, plain)), x, q, args[2])


def test_a_sum_over_pairs_has_second_derivatives():
    launch, plain, *args = pairs(32, 19)

    def second(function):
        return jit(lambda *args: jax.jvp(gradient(function), args, like(args, 1))[1])(*args)

    assert_close(second(launch), second(plain), 1e-4)


@pytest.mark.parametrize("ends", [None, np.int32(np.arange(64) * 7 % 40)], ids=["same", "own"])
def test_a_shared_tile_gets_the_sums_of_all_threads(ends):
    def plain(x, q):
        def step(total, j):
            return jnp.where(j % 64 < (43 if ends is None else ends), q[j] * total + x, total), None

        return jax.lax.scan(step, jnp.zeros(64), np.arange(128))[0]

    def launch(x, q):
        return cu.tiles(1, 64)(x, q, ends, jk.out(x), 128)

    assert_same_gradients(launch, plain, normal(64), 0.95 + normal(128) / 20)


def test_a_scatter_over_rows_of_any_length_needs_no_tape():
    lengths = np.array([3, 0, 400, 1, 36, 7])
    starts = np.int32([0, *lengths.cumsum()])
    rows, to = np.repeat(np.arange(6), lengths), np.arange(starts[-1], dtype=np.int32) % 9
    firsts = starts[:-1, None] + np.arange(3)
    lasts = firsts + np.maximum(-((firsts - starts[1:, None]) // 3), 0) * 3

    def launch(x, w):
        return cu.spread(1, (3, 2), tape=4)(x, w, starts, to, jk.out(9, fill=0), 6)

    def plain(x, w):
        y = jnp.zeros(9).at[to].add(x[6] * x[rows] * w * w)
        return y.at[0].add((x[:6, None] * np.float32(lasts % 2)).sum())

    assert_same_gradients(launch, plain, normal(7), normal(len(to)))
