"""Cooperative launches, thread-block clusters and TMA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cuda_hlo, gpu_launches, normal

import jaxkern as jk

groups = jk.Module(r"""
#include <cooperative_groups.h>
namespace cg = cooperative_groups;

// Every block reads what the opposite one wrote.
__global__ void mirror(const float* x, float* staged, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, n = gridDim.x * blockDim.x;
  staged[i] = x[i] + 1;
  cg::this_grid().sync();
  y[i] = staged[n - 1 - i];
}

#if __CUDA_ARCH__ >= 900
// Every block reads the shared memory of the next one in its cluster.
__device__ void pass_on(const float* x, float* y) {
  __shared__ float mine[32];
  cg::cluster_group cluster = cg::this_cluster();
  int i = blockIdx.x * 32 + threadIdx.x;
  mine[threadIdx.x] = x[i] + 1;
  cluster.sync();
  int next = (cluster.block_rank() + 1) % cluster.num_blocks();
  y[i] = cluster.map_shared_rank(mine, next)[threadIdx.x];
  cluster.sync();
}
#else
__device__ void pass_on(const float* x, float* y) {}
#endif
__global__ void ring(const float* x, float* y) { pass_on(x, y); }
#if __CUDA_ARCH__ >= 900
__global__ void __cluster_dims__(4) ring_of_4(const float* x, float* y) { pass_on(x, y); }
#endif
""")

tma = jk.Module(r"""
#include <cuda.h>

// Moves one box through shared memory, and shows its bytes there to `seen`.
__global__ void move(const __grid_constant__ CUtensorMap from,
                     const __grid_constant__ CUtensorMap to,
                     int rows, int columns, int bytes, void* seen) {
  __shared__ alignas(1024) char box[8192];
  __shared__ alignas(8) unsigned long long arrived;
  unsigned memory = __cvta_generic_to_shared(box), barrier = __cvta_generic_to_shared(&arrived);
  int column = blockIdx.x * columns, row = blockIdx.y * rows;
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
  asm volatile("fence.proxy.async;" ::: "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(memory), "l"(&from), "r"(column), "r"(row), "r"(barrier) : "memory");
  asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W; }"
               ::"r"(barrier) : "memory");
  if (seen) memcpy(seen, box, bytes);
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&to), "r"(column), "r"(row), "r"(memory) : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

struct Maps { CUtensorMap line, cube; };

// Stores the same 64 numbers at the start of `line` and at (1, 2, 4) of `cube`.
__global__ void stamp(const __grid_constant__ Maps maps) {
  __shared__ alignas(128) int box[64];
  for (int i = 0; i < 64; ++i) box[i] = i + 1;
  asm volatile("fence.proxy.async;"
               "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%2];"
               "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {4, 2, 1}], [%2];"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
               ::"l"(&maps.line), "l"(&maps.cube), "r"(unsigned(__cvta_generic_to_shared(box)))
               : "memory");
}
""")


@pytest.fixture
def hopper():
    if jk.device().capability < 90:
        pytest.skip("needs sm_90 or later")


def mirror(x):
    launch = groups.mirror(x.size // 32, 32, cooperative=True)
    return launch(x.ravel(), jk.scratch(x), jk.out(x))


def ring(x, kernel=None, cluster=4):
    return (kernel or groups.ring)(x.size // 32, 32, cluster=cluster)(x, jk.out(x))


def ring_answer(x, cluster=4):
    return np.roll(x.reshape(-1, cluster, 32), -1, axis=1).reshape(x.shape) + 1


def move(x, box=(8, 16), swizzle=None, seen=None, to=None):
    grid = (-(-x.shape[-1] // box[-1]), -(-x.shape[0] // box[0]))
    maps = (jk.tensor_map(each, box, swizzle=swizzle) for each in (x, to or jk.out(x)))
    return tma.move(grid, 1)(*maps, box[0], box[-1], box[0] * box[-1] * x.dtype.itemsize, seen)


each_feature = pytest.mark.parametrize(
    ("launch", "answer"),
    [(mirror, lambda x: x[::-1, ::-1] + 1), (ring, ring_answer), (move, lambda x: x)],
    ids=["cooperative", "cluster", "tma"],
)


@pytest.mark.gpu
@each_feature
def test_it_runs_eagerly_and_under_jit(hopper, launch, answer):
    x = normal(64, 32)
    np.testing.assert_array_equal(launch(x), answer(x))
    np.testing.assert_array_equal(jax.jit(launch)(x), answer(x))


@pytest.mark.gpu
@each_feature
def test_it_runs_under_nested_vmap(hopper, launch, answer):
    x = normal(2, 3, 64, 32)
    expected = [[answer(example) for example in row] for row in x]
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.vmap(launch)))(x), expected)


@pytest.mark.gpu
@each_feature
def test_it_runs_in_scan(hopper, launch, answer):
    x = normal(64, 32)
    steps = jax.jit(lambda x: jax.lax.scan(lambda x, _: (launch(x) * 2, None), x, length=5)[0])
    expected = functools.reduce(lambda x, _: answer(x) * 2, range(5), x)
    np.testing.assert_array_equal(steps(x), expected)


@pytest.mark.gpu
@each_feature
def test_it_is_replayed_from_a_cuda_graph_and_follows_moving_buffers(hopper, launch, answer):
    def eight_times(function, x):
        return functools.reduce(lambda x, _: function(x), range(8), x)

    chain = jax.jit(functools.partial(eight_times, launch))
    x = jnp.asarray(normal(64, 32))
    assert 0 in [gpu_launches(chain, x)[0] for _ in range(12)]
    inputs = [normal(64, 32, seed=seed) for seed in range(4)]
    for x, y in zip(inputs, [chain(x) for x in jax.device_put(inputs)], strict=True):
        np.testing.assert_array_equal(y, eight_times(answer, x))


@pytest.mark.gpu
def test_the_largest_cooperative_grid_runs_and_a_larger_one_is_refused_with_the_maximum():
    most = groups.mirror.occupancy(32) * jk.device().multiprocessors
    x = normal(most * 32)
    np.testing.assert_array_equal(mirror(x), x[::-1] + 1)
    with pytest.raises(jk.LaunchError, match=f"at most {most} blocks.*but got {most + 1}"):
        mirror(normal((most + 1) * 32))


@pytest.mark.gpu
def test_the_cluster_may_come_from_the_source_or_from_attributes(hopper):
    x = normal(64, 32)
    for kernel in groups.ring_of_4, groups.ring.with_attributes(required_cluster_width=4):
        np.testing.assert_array_equal(ring(x, kernel, None), ring_answer(x))
        batched = jax.vmap(functools.partial(ring, kernel=kernel, cluster=None))(
            x[None] * x[:3, :1, None]
        )
        np.testing.assert_array_equal(batched[2], ring_answer(x * x[2, 0]))


@pytest.mark.gpu
def test_vmap_of_clusters_is_one_launch(hopper):
    assert gpu_launches(jax.vmap(ring), normal(5, 64, 32))[0] == 1


@pytest.mark.gpu
def test_a_non_portable_cluster_runs_once_it_is_allowed(hopper):
    x = normal(64, 32)
    kernel = groups.ring.with_attributes(non_portable_cluster_size_allowed=True)
    np.testing.assert_array_equal(ring(x, kernel, 16), ring_answer(x, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float16", "int32", "complex64"])
def test_tma_moves_any_dtype_and_clips_boxes_at_the_edges(hopper, dtype):
    x = jnp.asarray(normal(21, 48) * 20).astype(dtype)
    np.testing.assert_array_equal(move(x, (8, 32)), x)


@pytest.mark.gpu
@pytest.mark.parametrize("swizzle", [None, 32, 64, 128])
def test_tma_swizzles_shared_memory_as_asked(hopper, swizzle):
    x = normal(8, (swizzle or 128) // 4)
    y, seen = move(x, x.shape, swizzle, jk.out(x))
    chunks = np.arange(x.size // 4)  # of 16 bytes
    order = chunks ^ (chunks // 8 % ((swizzle or 16) // 16))
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(seen.reshape(-1, 4), x.reshape(-1, 4)[order])


@pytest.mark.gpu
def test_tma_stores_into_part_of_an_inout_from_a_shared_input(hopper):
    x, canvases = normal(8, 16), normal(3, 16, 32)
    expected = canvases.copy()
    expected[:, :8, :16] = x
    np.testing.assert_array_equal(jax.vmap(lambda c: move(x, to=jk.inout(c)))(canvases), expected)


def stamp(line):
    cube = jk.out((4, 7, 16), np.int32, fill=0)
    maps = {"line": jk.tensor_map(jk.inout(line), 64), "cube": jk.tensor_map(cube, (2, 4, 8))}
    return tma.stamp(1, 1)(maps)


@pytest.mark.gpu
def test_tensor_maps_of_any_rank_go_in_structs_and_stay_aligned_under_vmap(hopper):
    lines, cubes = jax.vmap(stamp)(np.zeros((3, 67), np.int32))
    line, cube = np.zeros(67), np.zeros((4, 7, 16))
    line[:64] = np.arange(1, 65)
    cube[1:3, 2:6, 4:12] = line[:64].reshape(2, 4, 8)
    np.testing.assert_array_equal(lines, [line] * 3)
    np.testing.assert_array_equal(cubes, [cube] * 3)


@pytest.mark.gpu
def test_a_bare_cubin_takes_the_full_launch(hopper):
    x = normal(64, 32)
    mirror, ring_of_4, move = (
        jk.load(kernel.cubin)[kernel.symbol]
        for kernel in (groups.mirror, groups.ring_of_4, tma.move)
    )
    y = mirror(64, 32, cooperative=True)(x, jk.scratch(x), jk.out(x))
    np.testing.assert_array_equal(y, x[::-1, ::-1] + 1)
    np.testing.assert_array_equal(ring(x, ring_of_4, None), ring_answer(x))
    maps = (jk.tensor_map(each, x.shape) for each in (x, jk.out(x)))
    np.testing.assert_array_equal(move(1, 1)(*maps, *np.int32([64, 32, x.nbytes]), None), x)


def test_tensor_maps_in_a_struct_are_lowered_without_a_gpu():
    assert "jaxkern_launch" in cuda_hlo(jax.vmap(stamp), np.zeros((3, 67), np.int32))


@each_feature
def test_it_is_lowered_for_a_gpu_without_one(launch, answer):
    assert cuda_hlo(jax.vmap(launch), normal(3, 64, 32)).count("jaxkern_launch") == 1


@pytest.mark.cpu
@each_feature
def test_on_the_cpu_it_points_to_the_reference(launch, answer):
    x = normal(64, 32)
    with pytest.raises(jk.LaunchError, match=r"(?s)needs a GPU.*reference.*use_reference"):
        launch(x)
    with jk.options(use_reference=True):
        negated = jk.op(reference=lambda x: -x)(lambda x: launch(x))
        np.testing.assert_array_equal(negated(x), -x)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x: groups.mirror(1, 32)(x, jk.out(x), jk.out(x)), "cooperative=True"),
        (lambda x: ring(x, cluster=3), r"grid \(64, 1, 1\) is not a multiple of the cluster"),
        (lambda x: ring(x, cluster=16), "(?s)16 blocks, but at most 8.*non_portable"),
        (lambda x: ring(x, groups.ring_of_4, 2), r"\(4, 1, 1\) from __cluster_dims__"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_when_tracing(launch, message):
    with jk.options(arch="sm_90a"), pytest.raises(jk.LaunchError, match=message):
        jax.eval_shape(launch, normal(64, 32))


def test_a_grid_that_would_count_clusters_is_refused():
    with jk.options(arch="sm_90a"):
        ptx = groups.ring_of_4.ptx.replace(
            ".explicitcluster", ".blocksareclusters\n.reqntid 32, 1, 1"
        )
        if float(ptx.partition(".version")[2].split()[0]) < 9:
            pytest.skip("__block_size__ needs CUDA 13")
        kernel = jk.load(ptx).ring_of_4
        with pytest.raises(jk.LaunchError, match="would make the grid count clusters"):
            jax.eval_shape(lambda x: ring(x, kernel, None), normal(64, 32))


@pytest.mark.parametrize(
    ("shape", "box", "swizzle", "message"),
    [
        ((8, 10), (8, 4), None, "Rows must be a multiple of 16 bytes, not 40"),
        ((8, 16), (8, 2), None, "last axis must be a multiple of 16 bytes, not 8"),
        ((8, 16), (300, 4), None, "must be 1 to 256"),
        ((8, 16), (256, 256), None, "The box has 262144 bytes"),
        ((8, 16), (16,), None, "a size for each of the 2 axes"),
        ((8, 16), (8, 16), 32, "32 bytes at most, not 64"),
        ((1,) * 5 + (4,), (1,) * 5 + (4,), None, "one to five axes"),
    ],
)
def test_a_tensor_map_is_checked_against_the_rules_of_tma(shape, box, swizzle, message):
    with jk.options(arch="sm_90a"), pytest.raises(jk.ArgumentError, match=message):
        jax.eval_shape(lambda x: move(x, box, swizzle), normal(*shape))


def test_a_tensor_map_s_axis_ends_where_its_signed_coordinates_do():
    cu = jk.Module("__global__ void k(const __grid_constant__ CUtensorMap x) {}")

    def lower(*shape):
        launch = cu.k(1, 1)
        x = jax.ShapeDtypeStruct(shape, np.uint8)
        return cuda_hlo(lambda x: launch(jk.tensor_map(x, (16,) * len(shape))), x)

    assert "jaxkern_launch" in lower(2**31)
    with pytest.raises(jk.ArgumentError, match=r"1 to 2\*\*31 elements"):
        lower(2**31 + 16)
    with pytest.raises(jk.ArgumentError, match=r"strides below 2\*\*40"):
        lower(16, 2**20, 2**20)
