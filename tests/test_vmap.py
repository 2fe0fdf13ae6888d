"""vmap of an unmodified kernel is one custom call, and equals a Python loop bit for bit."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import cuda_hlo, gpu_launches, normal

import jaxkern as jk
from jaxkern._launch import batching

cu = jk.Module(r"""
__global__ void row_dot(const float* x, const float* w, float bias, float* y, int n) {
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += 32) sum += x[blockIdx.x * n + i] * w[i];
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x == 0) y[blockIdx.x] = sum + bias;
}
__global__ void place(const int* x, int* y) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  y[block] = *x + 10 * block + 1000 * gridDim.x * gridDim.y * gridDim.z;
}
__global__ void accumulate(const int* x, int* total, int* spare) {
  *spare += *x;
  *total += *spare;
}
__global__ void wide(const float* x, float* y, int n) {
  for (int i = threadIdx.x; i < n / 4; i += blockDim.x)
    reinterpret_cast<float4*>(y)[i] = reinterpret_cast<const float4*>(x)[i];
  if (threadIdx.x < n % 4) y[n - 1 - threadIdx.x] += x[n - 1 - threadIdx.x];
}
__device__ int stash;
__global__ void through_variable(const int* x, int* y) {
  if (threadIdx.x == 0) stash = *x;
  __syncthreads();
  y[threadIdx.x] = stash;
}
""")


def row_dot(x, w, bias=0.5):
    return cu.row_dot(x.shape[0], 32)(x, w, bias, jk.out(x.shape[:1]), x.shape[1])


def loop(function, in_axes):
    def looped(*args):
        pairs = list(zip(args, in_axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        examples = ([x if a is None else np.take(x, i, a) for x, a in pairs] for i in range(size))
        return np.stack([function(*example) for example in examples])

    return looped


def batched(shape, axis, size):
    return shape if axis is None else (*shape[:axis], size, *shape[axis:])


@pytest.mark.parametrize("in_axes", [(0, 0, 0), (0, None, None), (None, 1, None), (2, None, 0)])
def test_vmap_equals_a_loop(in_axes, both_plans):
    shapes = [(3, 50), (50,), ()]
    args = [normal(*batched(shape, axis, 5)) for shape, axis in zip(shapes, in_axes, strict=True)]
    mapped = jax.vmap(row_dot, in_axes)
    assert_array_equal(mapped(*args), loop(row_dot, in_axes)(*args))
    assert cuda_hlo(mapped, *args).count("custom_call") == 1


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product([(0, 0), (0, None), (None, 0)], repeat=2))
)
def test_nested_vmap_equals_nested_loops(outer, inner):
    shapes = zip([(2, 40), (40,)], outer, inner, strict=True)
    args = [normal(*batched(batched(shape, i, 3), o, 4)) for shape, o, i in shapes]
    mapped = jax.jit(jax.vmap(jax.vmap(row_dot, inner), outer))
    launches, y = gpu_launches(mapped, *args)
    assert_array_equal(y, loop(loop(row_dot, inner), outer)(*args))
    assert_array_equal(mapped(*args), y)
    assert launches == 1
    assert cuda_hlo(mapped, *args).count("custom_call") == 1


def test_three_levels_with_a_different_operand_each(both_plans):
    x, w, bias = normal(2, 1, 33), normal(3, 33), normal(4)
    mapped, looped = row_dot, row_dot
    for axes in [(None, None, 0), (None, 0, None), (0, None, None)]:
        mapped, looped = jax.vmap(mapped, axes), loop(looped, axes)
    assert_array_equal(mapped(x, w, bias), looped(x, w, bias))


def test_vmap_shares_unbatched_inputs_without_copying():
    x, w = normal(8, 4096), normal(64, 4096)
    mapped = jax.jit(jax.vmap(row_dot, (None, 0)))
    assert "64x8x4096" not in cuda_hlo(mapped, x, w)
    assert mapped.lower(x, w).compile().memory_analysis().temp_size_in_bytes < x.nbytes


@pytest.mark.parametrize("grid", [1, 2, (1, 2), (2, 1, 2), (1, 2, 2), (2, 3, 4)])
def test_the_kernel_sees_the_grid_of_one_example(grid):
    blocks, x = int(np.prod(grid)), jnp.arange(3)
    counted, y = gpu_launches(jax.vmap(lambda x: cu.place(grid, 1)(x, jk.out(blocks))), x)
    assert_array_equal(y, x[:, None] + 10 * np.arange(blocks) + 1000 * blocks)
    assert counted == 1


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_batch_may_pass_the_limit_of_the_grid(blocks, both_plans):
    x = jnp.arange(70_000)
    y = jax.vmap(lambda x: cu.place(blocks, 1)(x, jk.out(blocks)))(x)
    assert_array_equal(y, x[:, None] + 10 * np.arange(blocks) + 1000 * blocks)


@pytest.mark.parametrize("size", [0, 1])
def test_a_batch_may_be_empty_or_single(size, both_plans):
    y = jax.vmap(lambda x: cu.place(2, 1)(x, jk.out(2)))(jnp.arange(size))
    assert_array_equal(y, np.tile([2000, 2010], (size, 1)))


def test_each_example_has_its_own_inout_and_scratch(both_plans):
    def accumulate(x, total):
        return cu.accumulate(1, 1)(x, jk.inout(total), jk.scratch((), fill=100))

    x = jnp.arange(4)
    assert_array_equal(jax.vmap(accumulate, (0, None))(x, jnp.int32(7)), x + 107)
    assert_array_equal(jax.vmap(accumulate, (None, 0))(jnp.int32(7), x), x + 107)


def test_every_example_keeps_the_alignment_that_the_kernel_needs(both_plans):
    def wide(x):
        return cu.wide(1, 64)(x, jk.out(x, fill=0), x.size)

    x = normal(2, 3, 7, 143)
    assert_array_equal(jax.vmap(jax.vmap(wide))(x), x)
    assert "2x3x1004xf32" in cuda_hlo(jax.vmap(jax.vmap(wide)), x)
    assert "pad" not in cuda_hlo(jax.vmap(wide), normal(3, 1000))
    assert "pad" not in cuda_hlo(jax.vmap(row_dot), normal(3, 1, 1001), normal(3, 1001))


def test_a_kernel_that_writes_a_module_variable_is_looped():
    x = jnp.arange(60)
    launches, y = gpu_launches(jax.vmap(lambda x: cu.through_variable(1, 64)(x, jk.out(64))), x)
    assert_array_equal(y, np.repeat(x[:, None], 64, 1))
    assert launches == 60


def test_vmap_composes_with_scan_and_cond(both_plans):
    def run(x, flag):
        def step(total, x):
            return cu.accumulate(1, 1)(x, jk.inout(total), jk.scratch((), fill=0)), None

        return jax.lax.cond(flag, lambda: jax.lax.scan(step, jnp.int32(0), x)[0], lambda: -1)

    x = jnp.arange(12).reshape(3, 4)
    assert_array_equal(jax.vmap(run)(x, jnp.array([True, False, True])), [6, -1, 38])


def test_a_batch_past_the_limit_of_every_dimension_is_split(monkeypatch):
    monkeypatch.setattr(batching, "MAX_GRID", (10, 4, 4))
    x = jnp.arange(11)
    launches, y = gpu_launches(jax.vmap(lambda x: cu.place(3, 2)(x, jk.out(3))), x)
    assert_array_equal(y, x[:, None] + np.array([3000, 3010, 3020]))
    assert launches == 3


@pytest.mark.cpu
@pytest.mark.parametrize("grid", [(1, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 4)])
def test_the_blocks_of_an_example_start_together(grid, capfd, both_plans):
    say = jk.Module(r"""__global__ void k(const int* x, int*) { printf("%d", *x); }""").k
    jax.vmap(lambda x: say(grid, 1)(x, jk.out(())))(jnp.arange(3)).block_until_ready()
    assert capfd.readouterr().out == "000011112222"


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "examples"), [(1024, 600), (1, 70_000)])
def test_blocks_that_wait_for_each_other_still_meet(block, examples):
    kernel = jk.Module("""__global__ void k(const float*, int* arrived, int* met) {
      if (threadIdx.x == 0) {
        atomicAdd(arrived, 1);
        for (int i = 0; i < 200000 && atomicAdd(arrived, 0) < 4; ++i) {}
        met[blockIdx.y + 2 * blockIdx.z] = atomicAdd(arrived, 0) == 4;
      }
      __syncthreads();
    }""").k
    meet = jax.vmap(lambda x: kernel((1, 2, 2), block)(x, jk.scratch((), fill=0), jk.out(4)))
    assert meet(jnp.zeros(examples)).all()


HEAP = """__global__ void k(const int* x, int* y) {
  volatile int* p = new int[1 << 18];
  *y = -1;
  if (!p) return;
  for (int i = 0; i < 2000; ++i) p[i] = *x;
  *y = p[1999];
  delete[] p;
}"""


def test_each_example_has_the_whole_heap():
    kernel, x = jk.Module(HEAP).k, jnp.arange(20)
    launches, y = gpu_launches(jax.vmap(lambda x: kernel(1, 1)(x, jk.out(()))), x)
    assert_array_equal(y, x)
    assert launches == 20, "examples that run at once would draw on one heap"
