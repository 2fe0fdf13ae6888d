"""A kernel with no rule has the derivatives of what it computes, in both modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derived_support import assert_close, assert_same_derivatives, both_modes
from support import normal

import jaxkern as jk

# Memory


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_value_that_many_threads_store_to_one_place_counts_once(blocks):
    cu = jk.Module(r"""
    __global__ void echo(const float* x, float* y) {
      __shared__ float product;
      product = x[0] * x[1];
      __syncthreads();
      y[threadIdx.x % 2] = product * x[2 + threadIdx.x % 2];
    }""")
    assert_same_derivatives(
        lambda x: cu.echo(blocks, 40)(x, jk.out(2)), lambda x: x[0] * x[1] * x[2:], normal(4)
    )


@pytest.mark.parametrize("start", [jk.inout, lambda y: jk.out(y, fill=y)], ids=["inout", "fill"])
def test_a_starting_value_counts_where_it_is_read_or_left_and_not_where_it_is_replaced(start):
    cu = jk.Module(r"""
    __global__ void edit(const float* x, float* y) {
      int t = threadIdx.x;
      y[t] = x[t] * y[t + 6];
      __syncthreads();
      if (t < 2) y[2 * t + 2] = y[t] * y[t];
    }""")

    def plain(x, y):
        y = y.at[:3].set(x * y[6:])
        return y.at[2:5:2].set(y[:2] ** 2)

    assert_same_derivatives(
        lambda x, y: (cu.edit(1, 3)(x, start(y)), 2 * y),
        lambda x, y: (plain(x, y), 2 * y),
        normal(3),
        normal(9),
    )


def test_a_fill_that_broadcasts_gets_the_sum_and_scratch_passes_derivatives_on():
    cu = jk.Module(r"""
    __global__ void pool(const float* x, float* sums, float* y) {
      atomicAdd(&sums[threadIdx.x % 3], x[threadIdx.x]);
      __syncthreads();
      if (threadIdx.x < 3) y[threadIdx.x] *= sinf(sums[2 - threadIdx.x]);
    }""")
    assert_same_derivatives(
        lambda x, a, b: cu.pool(1, 12)(x, jk.scratch(3, fill=a), jk.out(5, fill=b)),
        lambda x, a, b: b * jnp.append(jnp.sin(a + x.reshape(4, 3).sum(0)[::-1]), jnp.ones(2)),
        normal(12),
        np.float32(0.3),
        np.float32(-1.2),
    )


def test_a_place_that_an_atomic_counter_handed_out_leads_back_to_its_thread():
    """The order may differ from run to run, so the kernel says what it was in this one."""
    cu = jk.Module(r"""
    __global__ void enlist(const float* x, int* next, float* y, int* owner) {
      int i = blockIdx.x * blockDim.x + threadIdx.x, place = atomicAdd(next, 1);
      y[place] = x[i] * x[i];
      owner[place] = i;
    }""")
    x, direction = normal(2, 64 * 96)

    def enlist(x):
        return cu.enlist(64, 96)(x, jk.scratch(1, fill=0), jk.out(x), jk.out(x.shape))

    y, pull_back, owner = jax.vjp(enlist, x, has_aux=True)
    assert_close(y, x[owner] ** 2)
    assert_close(pull_back(direction)[0][owner], 2 * x[owner] * direction)
    _, pushed, owner = jax.jvp(enlist, (x,), (direction,), has_aux=True)
    assert_close(pushed, (2 * x * direction)[owner])


@pytest.mark.parametrize("space", ["", "__shared__"], ids=["local", "shared"])
def test_an_array_may_hold_constants_among_values_that_have_derivatives(space):
    cu = jk.Module(
        r"""
    __global__ void pick(const float* x, const float* w, const int* at, float* y) {
      SPACE float rows[4][4];
      float* row = rows[threadIdx.x];
      row[0] = x[threadIdx.x], row[1] = w[threadIdx.x], row[2] = 0.5f, row[3] = w[0];
      y[threadIdx.x] = x[0] * row[at[threadIdx.x] & 3];
    }""",
        defines={"SPACE": space},
    )
    w, at = normal(4, seed=1), np.int32([0, 1, 2, 3])
    assert_same_derivatives(
        lambda x: cu.pick(1, 4)(x, w, at, jk.out(x)),
        lambda x: x[0] * jnp.array([x[0], w[1], 0.5, w[0]]),
        normal(4),
    )


def test_a_kernel_that_fills_over_half_of_shared_memory_has_derivatives():
    cu = jk.Module(r"""
    __global__ void rotate(const float* x, float* y, int n) {
      extern __shared__ float held[];
      for (int j = threadIdx.x; j < n; j += blockDim.x) held[j] = x[j] * x[j];
      __syncthreads();
      for (int j = threadIdx.x; j < n; j += blockDim.x) y[j] = x[j] * held[(j + 77) % n];
    }""")
    n = jk.device().max_shared // 5
    assert_same_derivatives(
        lambda x: cu.rotate(1, 512, 4 * n)(x, jk.out(x), n),
        lambda x: x * jnp.roll(x * x, -77),
        normal(n),
    )


def test_one_array_given_for_two_parameters_gets_both_gradients():
    cu = jk.Module(r"""
    __global__ void cross(const float* a, const float* b, const float* bias, float* y) {
      y[threadIdx.x] = a[threadIdx.x] * b[4 - threadIdx.x] + (bias ? bias[threadIdx.x] : 0);
    }""")
    assert_same_derivatives(
        lambda x: cu.cross(1, 5)(x, x, None, jk.out(x)), lambda x: x * x[::-1], normal(5)
    )


# Control


def test_a_search_credits_the_step_that_won():
    cu = jk.Module(r"""
    __global__ void nearest(const float* x, const float* sites, const int* state, float* y,
                            int* winner, int n) {
      float here = x[threadIdx.x], weight = cosf(here), least = INFINITY;
      for (int k = 0; k < n; ++k) {
        if (state[k] == 2) break;
        float gap = (here - sites[k]) * (here - sites[k]);
        if (state[k] == 1 || gap >= least) continue;
        least = gap;
        winner[threadIdx.x] = k;
      }
      y[threadIdx.x] = weight * least;
    }""")
    state, open_sites = np.int32([0, 1, 0, 0, 1, 0, 2, 0]), np.array([0, 2, 3, 5])
    assert_same_derivatives(
        lambda x, sites: cu.nearest(1, 20)(x, sites, state, jk.out(x), jk.out(20), 8)[0],
        lambda x, sites: jnp.cos(x) * ((x[:, None] - sites[open_sites]) ** 2).min(1),
        normal(20),
        normal(8),
    )


def test_threads_may_return_ahead_of_a_barrier_and_a_shuffle():
    cu = jk.Module(r"""
    __global__ void relay(const float* x, float* y, int n) {
      __shared__ float posted[96];
      int t = threadIdx.x;
      if (t >= n) return;
      posted[t] = sinf(x[t]);
      __syncthreads();
      float v = x[t];
      for (int k = 1; k <= t % 3; ++k) v *= posted[(t + 16 * k) % n];
      if (t % 8 >= 6) return;
      y[t] = v * __shfl_xor_sync(0x3f3f3f3f, v, 1);
    }""")
    t = np.arange(46)

    def plain(x):
        v = x
        for k in (1, 2):
            v *= jnp.where(k <= t % 3, jnp.roll(jnp.sin(x), -16 * k), 1)
        return jnp.where(t % 8 < 6, v * v[t ^ 1], 0)

    assert_same_derivatives(lambda x: cu.relay(1, 96)(x, jk.out(x, fill=0), 46), plain, normal(46))


def test_an_iteration_that_runs_until_it_converges_has_the_slope_of_its_limit():
    cu = jk.Module(r"""
    __global__ void root(const float* x, float* y) {
      float a = x[threadIdx.x], r = a;
      while (fabsf(r * r - a) > 1e-6f * a) r = (r + a / r) / 2;
      y[threadIdx.x] = r;
    }""")
    x = np.float32([0.01, 0.5, 2, 90, 4000])
    assert_same_derivatives(lambda x: cu.root(1, 5)(x, jk.out(x)), jnp.sqrt, x, tolerance=1e-4)


def test_a_block_reduction_and_a_block_scan_of_cub_have_derivatives():
    cu = jk.Module(r"""
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    __global__ void running(const float* x, float* sums, float* top) {
      using Scan = cub::BlockScan<float, 64>;
      using Reduce = cub::BlockReduce<float, 64>;
      __shared__ union { Scan::TempStorage scan; Reduce::TempStorage reduce; } room;
      float v[2] = {x[2 * threadIdx.x], x[2 * threadIdx.x + 1]};
      Scan(room.scan).InclusiveSum(v, v);
      for (int k = 0; k < 2; ++k) sums[2 * threadIdx.x + k] = v[k];
      __syncthreads();
      float most = Reduce(room.reduce).Reduce(v, [](float a, float b) { return a > b ? a : b; });
      if (threadIdx.x == 0) *top = most;
    }""")
    assert_same_derivatives(
        lambda x: cu.running(1, 64)(x, jk.out(x), jk.out(())),
        lambda x: (jnp.cumsum(x), jnp.cumsum(x).max()),
        normal(128),
    )


# Infinite slopes and NaN


def test_a_nan_on_the_side_that_is_not_chosen_stays_out_of_the_derivatives():
    cu = jk.Module(r"""
    __global__ void entropy(const float* x, float scale, float* y) {
      float p = x[threadIdx.x], term = scale * p * __logf(p) + __fdividef(scale, p);
      y[threadIdx.x] = p > 0 ? term : scale * p;
    }""")

    def plain(x, scale):
        p = jnp.where(x > 0, x, 1)
        return jnp.where(x > 0, scale * p * jnp.log(p) + scale / p, scale * x)

    assert_same_derivatives(
        lambda x, scale: cu.entropy(1, 4)(x, scale, jk.out(x)),
        plain,
        np.float32([-1, 0, 0.5, 2]),
        np.float32(0.7),
    )


def test_a_zero_stays_zero_through_an_infinite_slope():
    cu = jk.Module(r"""
    __global__ void springs(const float* x, float* y, int n) {
      float sum = 0;
      for (int j = 0; j < n; ++j) {
        float gap = x[threadIdx.x] - x[j], length = sqrtf(gap * gap);
        sum += cosf(length);
      }
      y[threadIdx.x] = sum;
    }""")
    assert_same_derivatives(
        lambda x: cu.springs(1, 4)(x, jk.out(x), 4),
        lambda x: jnp.cos(x[:, None] - x).sum(1),
        np.float32([0.5, -1, 0.5, 2]),
    )


def test_an_element_that_the_loss_leaves_out_may_be_nan():
    cu = jk.Module(r"""
    __global__ void roots(const float* x, const float* w, float* y) {
      y[threadIdx.x] = *w * sqrtf(x[threadIdx.x]) * logf(x[threadIdx.x]);
    }""")
    x, w = np.float32([-1, 0, np.nan, np.inf, 4]), np.float32([3])
    assert_close(
        jax.grad(lambda x, w: cu.roots(1, 5)(x, w, jk.out(x))[4], (0, 1))(x, w),
        jax.grad(lambda x, w: w[0] * jnp.sqrt(x[4]) * jnp.log(x[4]), (0, 1))(x, w),
    )


def test_a_function_that_saturates_after_an_overflow_has_a_slope():
    cu = jk.Module(r"""
    __global__ void gate(const float* x, float* y) {
      y[threadIdx.x] = x[threadIdx.x] / (1 + expf(-x[threadIdx.x]));
    }""")
    x = np.float32([-200, -89, -50, 0, 50, 200])
    assert_same_derivatives(lambda x: cu.gate(1, 6)(x, jk.out(x)), jax.nn.silu, x)


# Arguments


def test_scalars_symbols_and_the_fields_of_a_struct_have_derivatives():
    cu = jk.Module(r"""
    __constant__ float taps[3];
    __device__ float bias;
    struct Signals { int n; const float* x; float* y; };
    __global__ void filter(Signals s, float gain, double offset) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= s.n) return;
      float sum = bias;
      for (int k = 0; k < 3; ++k) sum += taps[k] * s.x[i + k];
      s.y[i] = s.y[i] * gain * sum + offset * offset;
    }""")

    def launch(x, y, taps, bias, gain, offset):
        run = cu.filter(threads=300, symbols={"taps": taps, "bias": bias})
        return run({"n": 300, "x": x, "y": jk.inout(y)}, gain, offset)

    def plain(x, y, taps, bias, gain, offset):
        return y * gain * (bias + jnp.correlate(x, taps, precision="highest")) + offset**2

    args = normal(302), normal(300), normal(3), *np.float32([0.2, 1.5, -0.4])
    assert_same_derivatives(launch, plain, *args, tolerance=1e-4)


def test_integer_results_stand_beside_float_ones_and_have_no_tangent():
    cu = jk.Module(r"""
    __global__ void split(const float* x, int* whole, float* rest) {
      float v = 3 * x[threadIdx.x];
      rest[threadIdx.x] = v - (whole[threadIdx.x] = int(v));
    }""")
    x = np.float32([0.1, 0.9, -1.2])
    (whole, _), (of_whole, of_rest) = jax.jvp(
        lambda x: cu.split(1, 3)(x, jk.out(3), jk.out(x)), (x,), (x,)
    )
    assert whole.tolist() == [0, 2, -3] and of_whole.dtype == jax.dtypes.float0
    assert_close(of_rest, 3 * x)


def test_what_is_not_differentiated_may_do_what_has_no_derivative():
    cu = jk.Module(r"""
    __global__ void mix(const float* x, const float* noise, float* y) {
      float scrambled = __int_as_float(__float_as_int(noise[threadIdx.x]) + 12345);
      y[threadIdx.x] = x[threadIdx.x] * scrambled;
    }""")
    x, noise = normal(2, 6)
    scrambled = (noise.view(np.int32) + 12345).view(np.float32)
    assert_same_derivatives(lambda x: cu.mix(1, 6)(x, noise, jk.out(x)), lambda x: x * scrambled, x)


def test_an_empty_grid_hands_back_the_derivatives_of_its_starting_values():
    cu = jk.Module("__global__ void add(const float* x, float* y) { *y += *x; }")
    assert_same_derivatives(
        lambda x, y: cu.add(0, 1)(x, jk.inout(y)), lambda x, y: y, normal(1), normal(2)
    )


# Types


def test_complex_numbers_follow_the_convention_of_jax():
    cu = jk.Module(r"""
    #include <cuda/std/complex>
    using Complex = cuda::std::complex<float>;
    __global__ void turn(const Complex* z, const float* angle, Complex* y, float* power) {
      int t = threadIdx.x;
      y[t] = z[t] * conj(z[3 - t]) * Complex(cosf(angle[t]), sinf(angle[t]));
      power[t] = norm(z[t]) + abs(z[t]);
    }""")
    assert_same_derivatives(
        lambda z, angle: cu.turn(1, 4)(z, angle, jk.out(z), jk.out(angle)),
        lambda z, angle: (z * z[::-1].conj() * jnp.exp(1j * angle), abs(z) ** 2 + abs(z)),
        normal(8).view(np.complex64),
        normal(4),
    )


def test_floats_that_are_copied_as_integers_keep_their_derivatives():
    cu = jk.Module(r"""
    __global__ void flip(const float* x, float* y) {
      ((uint4*)y)[threadIdx.x] = ((const uint4*)x)[1 - threadIdx.x];
    }""")
    assert_same_derivatives(
        lambda x: cu.flip(1, 2)(x, jk.out(x)), lambda x: jnp.roll(x, 4), normal(8)
    )


NARROW = jk.Module(r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
template <class T> __global__ void scale(const T* x, const T* w, const int* which, T* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  T sum = 0;
  for (int k = 0; k < n; ++k) sum += x[i] * w[which[i]];
  y[i] = sum;
}
template <class T, class Pair> __global__ void pairs(const T* x, T* y) {
  Pair v = ((const Pair*)x)[threadIdx.x], other = __shfl_xor_sync(~0u, v, 1);
  atomicAdd((Pair*)y + threadIdx.x / 2, __hfma2(__habs2(v), __lowhigh2highlow(other), -v));
}""")


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("threads, steps", [(8192, 1), (1, 8192)], ids=["threads", "steps"])
def test_gradients_of_16_bits_are_summed_in_float32(dtype, threads, steps):
    """In 16 bits, a sum of ones would stop at 2048 or at 256."""
    x, which = np.ones(threads, dtype), np.ones(threads, np.int32)
    run = NARROW.scale(*((32, 256) if threads > 1 else (1, 1)))
    _, pull_back = jax.vjp(lambda w: run(x, w, which, jk.out(x), steps), np.ones(2, dtype))
    assert_close(pull_back(x)[0], np.array([0, 8192], dtype), 0)


@pytest.mark.parametrize("dtype, pair", [(jnp.float16, "half2"), (jnp.bfloat16, "nv_bfloat162")])
def test_packed_pairs_have_a_derivative_in_each_half(dtype, pair):
    def plain(x):
        v = x.astype(np.float32).reshape(16, 2, 2)
        return (abs(v) * v[:, ::-1, ::-1] - v).sum(1).ravel().astype(dtype)

    x = (normal(64) / 2).astype(dtype)
    found = both_modes(lambda x: NARROW.pairs[dtype, pair](1, 32)(x, jk.out(32, fill=0)), x)
    assert_close(found, both_modes(plain, x), 3 * float(jnp.finfo(dtype).eps))
