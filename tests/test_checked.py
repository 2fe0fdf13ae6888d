"""Under `checked=True` a GPU reports a kernel's fault as the interpreter does, and goes on.

Without a GPU, the interpreter runs the guarded PTX in its place.
"""

import contextlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import kernel
from support import gpu_launches, run_python

import jaxkern as jk
from jaxkern._launch.launch import rehearsing

pytestmark = pytest.mark.no_sanitizer

HELPERS = """
__constant__ int table[4] = {1, 2, 3, 4};
__device__ int counts[3];
__device__ __noinline__ int* pass(int* p) { return p + blockIdx.x; }
__device__ __noinline__ int* escape(int t) { int a[2] = {t, t}; return pass(a); }
__device__ __noinline__ int pick(const int* p, int i) { return p[i]; }
__device__ int descend(int n) { return n ? descend(n + 1) * 3 % n : 0; }
"""


@contextlib.contextmanager
def checking():
    with jk.options(checked=True), rehearsing(jax.default_backend() == "cpu"):
        yield


@contextlib.contextmanager
def interpreting():
    cpu = jax.devices("cpu")[0]
    with jk.options(checked=False), rehearsing(False), jax.default_device(cpu):
        yield


def message(call, mode=checking):
    """The error of the call, from the kernel's name to the end of its description."""
    with mode(), pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as error:
        jax.block_until_ready(call())
    found = re.search(r"jaxkern: (kernel .*:(\n    line .*)?\n  .*\.)", str(error.value))
    assert found, error.value
    return found[1]


def same_message(call):
    found = message(call)
    assert found == message(call, interpreting)
    return found


def same_values(call):
    with checking():
        found = jax.device_get(call())
    with jk.options(checked=False):
        jax.tree.map(np.testing.assert_array_equal, found, jax.device_get(call()))
    return found


def launch(body, grid=1, block=64, shared=0, *, before=HELPERS, size=None):
    """A call of `k(const int* x, int* y)`, where `x` counts from zero and `y` starts as zeros."""
    k, size = kernel(body, before), size or int(np.prod(grid) * np.prod(block))
    return lambda: k(grid, block, shared)(np.arange(size, dtype=np.int32), jk.out((size,), fill=0))


def test_an_overrun_names_the_kernel_line_block_thread_element_and_size():
    assert same_message(launch("int i = b * 64 + t;\ny[i] = x[i + 1];", grid=3, size=150)) == (
        "kernel k at source.cu:4, block (2, 0, 0), thread (21, 0, 0):\n"
        "    line 4 | y[i] = x[i + 1];\n"
        "  out-of-bounds read of 4 bytes at x[150], but `x` has 150 elements of int32. "
        "Check the index."
    )


def test_an_error_names_all_three_axes():
    body = "if (blockIdx.y == 2 && blockIdx.z == 1 && threadIdx.y == 3 && threadIdx.z) y[-1] = t;"
    assert "block (0, 2, 1), thread (0, 3, 1)" in same_message(launch(body, (2, 3, 2), (5, 4, 2)))


COPY = """__shared__ __align__(16) int s[64]; int to = %s, from = %s, bytes = %s;
  if (t < %d) asm volatile("cp.async.ca.shared.global [%%0], [%%1], 16, %%2;"
    :: "r"((unsigned)__cvta_generic_to_shared(s + to)), "l"(x + from), "r"(bytes) : "memory");
  asm volatile("cp.async.wait_all;" ::: "memory"); __syncthreads(); y[t] = s[t];"""

FAULTS = {
    "y[t - 1] = 1;": "out-of-bounds write of 4 bytes at y[-1]",
    "y[t - 1u] = 1;": "y[4294967295]",
    "y[t - 1] = x[t + 1];": "y[-1]",
    "atomicAdd(y + 64, 1);": "atomic write of 4 bytes at y[64]",
    "y[t] = ((const char*)x)[256 + t];": "read of 1 byte at x[64]",
    "\ny[t] = __ldg(x + 64);": "source.cu:4",
    "((int4*)y)[t] = {t, t, t, t};": "write of 16 bytes at y[64]",
    "*(int4*)(y + 1) = {t, t, t, t};": "misaligned write of 16 bytes at y[1]",
    "y[t] = *(const int*)((const char*)x + x[2]);": "misaligned read of 4 bytes at x[0] plus 2",
    "const_cast<int*>(x)[t + 3] = 1;": "write to an input: write of 4 bytes at x[3]",
    "atomicMax(const_cast<int*>(x), t);": "write to an input",
    "y[t] = ((int*)(size_t)x[0])[t];": "null pointer",
    "*(int*)((-1ll << 50) * x[1]) = 1;": "wild pointer: 0xfffc000000000000",
    "y[t] = pick(x, t + 1);": "x[64]",
    "y[t] = (x[t] % 2 ? x : y)[t + 1];": "x[64]",
    "const int* p = x; for (int i = 0; i < x[3]; ++i) y[t] += p[t + i], p = i ? x : y + 64;": (
        "y[65]"
    ),
    "__shared__ float tile[8][4]; tile[0][t] = t; __syncthreads(); y[t] = tile[1][1];": "tile[32]",
    """__shared__ int s[66]; s[t] = t; __syncthreads();
    if (t == 63) y[t] = s[t] + s[t + 1] + s[t + 2] + s[t + 3] + s[t + 4];""": "s[66]",
    "extern __shared__ float rest[]; rest[t] = 1;": "and `shared` in the launch",
    "int a[5]; for (int i = 0; i < 5; ++i) a[i] = x[i]; y[t] = a[t];": "byte 20 of local memory",
    "y[t] = *escape(t);": "local memory of a function that has returned",
    "y[t] = table[t];": "table[4]",
    "counts[t] = 1;": "counts[3]",
    COPY % ("4 * t", "4 * t + 4", "x[16]", 16): "read of 16 bytes at x[64]",
    COPY % ("4 * t", "0", "x[16]", 17): "write of 16 bytes at s[16]",
    "assert(x[t] < 40);": "(40, 0, 0):\n    line 3 | assert(x[t] < 40);\n  assertion `x[t] < 40`",
    "if (t == 9) __trap();": "trap",
    "y[t] = ((int (*)(int))(size_t)x[t])(t);": "null function pointer",
    "int* p = (int*)malloc(8); p[x[2]] = t; y[t] = *p;": "byte 8 of a block from malloc",
    "volatile int* p = (int*)malloc(8); free((int*)p); y[t] = *p;": "has been freed",
    "free(y);": "not from malloc",
    'printf("%d %s", t, (const char*)(y + 64));': "read of 1 byte at y[64]",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_has_the_interpreters_words(body):
    assert FAULTS[body] in same_message(launch(body))


# The interpreter has other addresses, and another stack.
ALIKE = {
    "y[t] = x[(long long)x[1] << 38];": "wild pointer: x[274877906944]",
    "*(int*)(0x7f0000001000 + x[0]) = 1;": "wild pointer: 0x7f0000001000",
    """__shared__ int p[64], q[64]; p[t] = q[t] = t; __syncthreads();
    y[t] = p[x[1] << 20] + q[x[0]];""": "p[1048576], which is in no shared variable",
    "y[t] = ((int (*)(int))x)(t);": "wild function pointer",
    "y[t] = descend(x[1]);": "stack overflow",
    """__shared__ const int* p; if (!t) p = x; __syncthreads();
    y[t] = p[t - (1ll << 36)];""": "wild pointer",
}


@pytest.mark.parametrize("body", ALIKE)
def test_a_stray_pointer_and_an_endless_recursion_are_caught(body):
    assert ALIKE[body] in message(launch(body))


@pytest.mark.parametrize("pointer", ["x", "(x[1] ? x : y)", "(x[0] ? y : x)"])
def test_an_index_that_lands_in_another_array_is_out_of_bounds(pointer):
    cu = jk.Module(f"""__global__ void k(const int* x, int* y) {{
      __shared__ volatile int halves[2];
      halves[0] = y - x, halves[1] = (y - x) >> 32;
      *y = {pointer}[(long long)halves[1] << 32 | unsigned(halves[0])];
    }}""")
    found = message(lambda: cu.k(1, 1)(np.arange(4, dtype=np.int32), jk.out((4,))))
    assert "out-of-bounds read" in found and "x[" in found.splitlines()[-1]


SOUND = [
    "y[t] = (x + (y - x))[t] + 1;",
    "y[t] = ((const int*)(((size_t)x + 15) / 16 * 16))[t] + *(const int*)((size_t)(x + t) & ~15);",
    "const int* volatile p = x - 1000; y[t] = p[1000 + t];",
    "__shared__ const int* p; if (!t) p = x + 64; __syncthreads(); y[t] = p[-1 - t];",
    "y[t] = *(const int*)__shfl_xor_sync(~0u, (size_t)(t % 2 ? x + t : table + 1), 1);",
    "const int* p = t % 2 ? x : nullptr; y[t] = p ? p[t] : table[t % 4];",
    """__shared__ int s[64]; int a[4] = {t, 1, 2, 3}; s[t] = t; __syncthreads();
    const int* all[] = {x, s, a, counts}; y[t] = all[x[t] % 4][x[2]];""",
    """int* p[2]; for (int i = 0; i < x[2]; ++i) *(p[i] = new int) = t + i;
    y[t] = *p[0] * *p[1]; delete p[0], delete p[1];""",
    "if (t >= 40) return; __shared__ int s[40]; s[t] = x[t]; __syncthreads(); y[t] = s[39 - t];",
    "y[t] = sinf(x[t] * 1e9f) * 1000;",
    COPY % ("4 * t", "t < 8 ? 4 * t : 1000", "t < 8 ? x[16] : 0", 16),
]


@pytest.mark.parametrize("body", SOUND)
def test_a_sound_kernel_gives_the_same_values(body):
    assert same_values(launch(body)).any()


def test_recursion_and_virtual_calls_are_checked():
    before = """struct A { __device__ virtual int f(const int* p, int i) { return p[i]; } };
      struct B : A { __device__ int f(const int* p, int i) { return p[i + 1]; } };
      __device__ __noinline__ int fold(const int* p, int n) {
        return n ? fold(p, n - 1) * 3 % 1001 + p[n] : 0; }"""
    virtual = "A a; B c; A* volatile o = t %% 2 == %d ? &a : &c; y[t] = o->f(x, t);"
    same_values(launch(virtual % 1, before=before))
    assert "x[64]" in same_message(launch(virtual % 0, before=before))
    same_values(launch("y[t] = fold(x, t % 16);", before=before))
    assert "read of 4 bytes at x[8]" in message(
        launch("*y = fold(x, 8);", 1, 1, before=before, size=8)
    )


TILES = """#include <mma.h>
using namespace nvcuda::wmma;
__global__ void k(const __half* a, float* c, int at) {
  fragment<matrix_a, 16, 16, 16, __half, row_major> p;
  fragment<matrix_b, 16, 16, 16, __half, col_major> q;
  fragment<accumulator, 16, 16, 16, float> r;
  load_matrix_sync(p, a, 16), load_matrix_sync(q, a + at, 16), fill_fragment(r, 0);
  mma_sync(r, p, q, r), store_matrix_sync(c, r, 16, mem_row_major);
}
__global__ void rows(int* y, int step) {
  __shared__ __align__(16) int s[32];
  s[threadIdx.x] = threadIdx.x, __syncwarp();
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(y[threadIdx.x])
    : "r"((unsigned)__cvta_generic_to_shared(s + threadIdx.x * step)) : "memory");
}"""


def test_a_warp_skips_a_matrix_load_as_one():
    cu, a = jk.Module(TILES), np.ones(256, np.float16)
    assert (same_values(lambda: cu.k(1, 32)(a, jk.out((256,)), 0)) == 16).all()
    assert "a[271], but `a` has 256" in message(lambda: cu.k(1, 32)(a, jk.out((256,)), 16))
    assert same_values(lambda: cu.rows(1, 32)(jk.out((32,)), 4)).tolist() == list(range(32))
    assert "thread (4, 0, 0)" in message(lambda: cu.rows(1, 32)(jk.out((32,)), 8))


def test_a_swap_of_the_word_around_a_last_byte_is_no_fault():
    cu = jk.Module("""__global__ void k(char* y, int shift) {
      for (unsigned old = 0, seen = 1; old != seen;)
        seen = old, old = atomicCAS((unsigned*)y, seen, seen + (1 << shift));
    }""")

    def call(shift):
        return cu.k(1, 1)(jk.out((3,), np.int8, fill=0), shift)

    assert same_values(lambda: call(16)).tolist() == [0, 0, 1]
    assert "`y` has 3 elements" in same_message(lambda: call(24))


STUCK = [
    "int i = t; while (x[i] != -1) ++i; y[t] = i;",
    "int n = x[t + 64]; while (n != 1) n = n % 2 ? 3 * n + 1 : n / 2, atomicAdd(y, 1);",
    "while (!atomicCAS(y + 64, 0, 1)) {}",
    "if (t == 33) y[x[1] * 64] = 1; else while (!((volatile int*)y)[0]) {} __syncthreads();",
    "if (t == 1) y[x[1] * 64] = 1; else while (!((volatile int*)y)[0]) {} __syncwarp();",
    "if (t < 8) { y[t + 64] = 1; return; } __syncthreads(); y[t] = __shfl_xor_sync(~0u, t, 1);",
    "int v = x[t + 60]; __syncthreads(); y[t] = __shfl_xor_sync(~0u, v, 1);",
    """if (t < 32) while (!atomicCAS(y + 64, 0, 1)) {}
    asm volatile("barrier.sync 1, 64;"); y[t] = 1;""",
]


@pytest.mark.parametrize("body", STUCK)
def test_no_thread_waits_for_ever_on_a_skipped_access(body):
    assert re.search(r"at [xy]\[64\]", message(launch(body)))


def test_a_fault_is_named_and_not_what_follows_from_it():
    body = """__shared__ int s[64]; s[t] = x[t == 40 ? 64 : 1]; __syncthreads();
      y[s[(t + 40) % 64] - 1] = 1;"""
    assert "thread (40, 0, 0)" in same_message(launch(body))


def test_the_first_fault_is_the_same_on_every_run():
    call = launch("y[b < 299 ? b : -b] = x[t];", grid=600, size=600)
    assert all("y[-299]" in message(call) for _ in range(3))


def test_an_input_keeps_its_value_and_the_process_goes_on():
    x = jnp.arange(4)
    assert "write to an input" in message(lambda: kernel("((int*)x)[t] = 9;")(1, 4)(x, jk.out(x)))
    assert x.tolist() == [0, 1, 2, 3] == same_values(launch("y[t] = x[t];", block=4)).tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "float8_e4m3fn", "int32", "int8", "bool"])
def test_what_a_kernel_leaves_unwritten_is_the_interpreters_poison(dtype, x64):
    cu = jk.Module("__global__ void k(void* y) {}")
    with checking():
        found = np.asarray(cu.k(1, 1)(jk.out((3,), dtype)))
    if jnp.issubdtype(dtype, jnp.floating):
        assert np.isnan(found).all()
    else:
        assert found.tolist() == 3 * [{"int32": 2147450879, "int8": 127, "bool": True}[dtype]]


FIELDS = """struct Pair { const float* in[2]; float* out; };
__constant__ float weights[3];
__global__ void k(Pair p, int n, float scale) {
  int t = threadIdx.x;
  p.out[t] = scale * p.in[t % 2][t] * weights[n];
}"""


def test_fields_symbols_and_traced_scalars_are_checked():
    cu, x = jk.Module(FIELDS), np.ones(8, np.float32)

    def call(second, n):
        k = cu.k(1, 8, symbols={"weights": x[:3]})
        return jax.jit(lambda s: k({"in": [x, second], "out": jk.out(x)}, n, s))(2.0)

    assert (same_values(lambda: call(x, 2)) == 2).all()
    assert "p.in[1][5], but `p.in[1]` has 5" in same_message(lambda: call(x[:5], 2))
    assert "weights[3]" in same_message(lambda: call(x, 3))


@pytest.mark.parametrize("shape", [(6,), (2, 3), (8192,)])
def test_each_example_has_only_its_own_part(shape):
    k = kernel("y[t] = x[t + (x[0] == 20)] + counts[t % 3];", HELPERS)
    xs = np.arange(4 * np.prod(shape), dtype=np.int32).reshape(*shape, 4)

    def call(xs):
        function = lambda x: k(1, 4)(x, jk.out(x))  # noqa: E731
        for _ in shape:
            function = jax.vmap(function)
        return function(xs)

    found = same_message(lambda: call(xs))
    assert "vmap example 5" in found and "has 4 elements of int32 in each example" in found
    with checking():
        count, ys = gpu_launches(call, xs + 1)
    assert count == 1 and (ys == xs + 1).all()


def test_nested_examples_are_named_by_each_axis():
    cu = jk.Module(
        "__global__ void k(const int* i, const int* j, int* y) { y[*i == 1 && *j == 2] = 1; }"
    )
    inner = jax.vmap(lambda i, j: cu.k(1, 1)(i, j, jk.out((1,))), (None, 0))
    call = lambda: jax.vmap(inner, (0, None))(np.arange(2), np.arange(4))  # noqa: E731
    assert "vmap example (1, 2)" in same_message(call)


def test_a_fault_ends_a_scan_and_is_seen_among_intermediate_values():
    k = kernel("y[t] = x[t + (x[0] == 5)] + 1;")

    def call(steps):
        step = lambda x, _: (k(1, 64)(k(1, 64)(x, jk.out(x)), jk.out(x)), None)  # noqa: E731
        return jax.jit(lambda x: jax.lax.scan(step, x, length=steps)[0].sum())(np.zeros(64, "i4"))

    assert same_values(lambda: call(2)) == 256
    assert "x[64]" in same_message(lambda: call(10))


def test_a_launch_without_outputs_is_checked():
    cu = jk.Module("__global__ void k(const int* x) { assert(x[threadIdx.x] < 3); }")
    function = jax.jit(lambda x: (cu.k(1, 4)(x), x + 1))
    assert "assertion" in message(lambda: function(np.arange(4)))


def test_derived_gradients_and_elementwise_functions_are_checked():
    cu = jk.Module("""__global__ void k(const float* x, float* y, int shift) {
      y[threadIdx.x] = sinf(x[threadIdx.x + shift]); }
    __device__ float steps[2] = {1, 2};
    __device__ float look(float x) { return steps[int(x)] * x; }""")
    x, look = np.linspace(0, 1.5, 8, dtype=np.float32), jk.elementwise(cu.look)
    slope = jax.grad(lambda x, shift: cu.k(1, 8)(x, jk.out(x), shift).sum())
    same_values(lambda: (slope(x, 0), look(x), jax.grad(lambda x: look(x).sum())(x)))
    assert "x[8]" in message(lambda: jax.jit(slope, static_argnums=1)(x, 1))
    assert "steps[2]" in same_message(lambda: look(x + 1))


def test_loaded_ptx_is_checked():
    k = kernel("y[t] = x[t + 1];")
    with jk.options(arch="compute_80"):
        loaded = jk.load(k.ptx).k
    x = np.arange(8, dtype=np.int32)
    assert "[8], but" in same_message(lambda: loaded(1, 8)(x, jk.out(x)))


def test_a_sharded_batch_is_checked():
    k, xs = kernel("y[t] = x[t + (x[0] == 20)];"), np.arange(32, dtype=np.int32).reshape(8, 4)
    mesh = jax.sharding.Mesh(jax.devices()[:4], "i")

    def call(xs):
        placed = jax.device_put(xs, jax.NamedSharding(mesh, jax.P("i")))
        return jax.jit(jax.vmap(lambda x: k(1, 4)(x, jk.out(x))))(placed)

    assert (same_values(lambda: call(xs + 1)) == xs + 1).all()
    assert "vmap example 5" in message(lambda: call(xs))


def test_an_export_keeps_its_checks():
    k, x = kernel("y[t] = x[t + x[0]];"), np.zeros(4, np.int32)
    with checking():
        function = jax.jit(lambda x: k(1, 4)(x, jk.out(x)))
        saved = jax.export.export(function, disabled_checks=jk.export_checks())(x).serialize()
    assert "x[4]" in message(
        lambda: jax.export.deserialize(saved).call(x + 1), contextlib.nullcontext
    )


def test_the_option_changes_only_a_gpus_program(monkeypatch):
    k, x = kernel("y[t] = x[t];"), np.zeros(4, np.int32)

    def lowered(platform):
        with jk.options(arch="sm_90a"), rehearsing(False):
            traced = jax.jit(lambda x: k(1, 4)(x, jk.out(x))).trace(x)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    monkeypatch.delenv("JAXKERN_CHECKED", raising=False)
    assert "jaxkern_report" not in lowered("cuda")
    with jk.options(checked=True):
        assert "jaxkern_report" in lowered("cuda") and "jaxkern_report" not in lowered("cpu")
    monkeypatch.setenv("JAXKERN_CHECKED", "1")
    jax.clear_caches()
    assert "jaxkern_report" in lowered("cuda")
    with jk.options(checked=False):
        assert "jaxkern_report" not in lowered("cuda")


HUNGRY = """__global__ void k(const float* x, float* y) {
  float v[52], sum = 0;
  for (int i = 0; i < 52; ++i) v[i] = ((volatile float*)x)[threadIdx.x + 1024 * i];
  __syncthreads();
  for (int i = 0; i < 52; ++i) sum += v[i] * ((volatile float*)x)[threadIdx.x ^ i];
  y[threadIdx.x] = sum;
}"""

TOGETHER = """#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__global__ void grid(int* y, int* z, int shift) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, n = gridDim.x * blockDim.x;
  y[i + shift] = i;
  cg::this_grid().sync();
  z[i] = y[n - 1 - i];
}
__global__ void cluster(int* y, int shift, int step) {
#if __CUDA_ARCH__ >= 900
  __shared__ int s[32];
  auto all = cg::this_cluster();
  s[threadIdx.x] = blockIdx.x, all.sync();
  int* other = all.map_shared_rank(s, all.block_rank() ^ step);
  y[blockIdx.x * 32 + threadIdx.x] = other[threadIdx.x + shift], all.sync();
#endif
}"""
together = jk.Module(TOGETHER)


def whole_grid(shift):
    blocks = together.grid.occupancy(256) * jk.device().multiprocessors
    y = jk.out((blocks * 256,))
    return together.grid(blocks, 256, cooperative=True)(y, y, shift)


def neighbours(shift, step):
    return together.cluster(4, 32, cluster=2)(jk.out((128,)), shift, step)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100"])
def test_guarded_kernels_assemble(arch):
    def everything():
        y = jk.out((512,))
        return [
            launch(
                "{" + "}{".join([*FAULTS, *SOUND[:8]]).replace("__trap", "if (x[1]) __trap") + "}"
            )(),
            launch(STUCK[-1])(),
            jk.Module(TILES).k(1, 32)(np.ones(256, np.float16), jk.out((256,)), 0),
            together.grid(2, 256, cooperative=True)(y, y, 0),
            arch != "sm_80" and neighbours(0, 1),
        ]

    with jk.options(checked=True, arch=arch):
        text = jax.jit(everything).trace().lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jaxkern_report") == 4 + (arch != "sm_80")


def test_a_kernel_that_is_short_of_registers_still_runs_1024_threads():
    k, x = jk.Module(HUNGRY).k, np.ones(1024 * 52, np.float32)
    assert (same_values(lambda: k(1, 1024)(x, jk.out((1024,)))) == 52).all()


def test_a_debug_build_is_checked():
    cu = jk.Module("__global__ void k(int* y) {\n  y[threadIdx.x] = 1;\n}", options=["-G"])
    assert "source.cu:2" in same_message(lambda: cu.k(1, 5)(jk.out((4,))))
    with jk.options(checked=True, arch="sm_90a"):
        traced = jax.jit(lambda: cu.k(1, 5)(jk.out((4,)))).trace()
    assert "jaxkern_report" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
def test_a_cooperative_grid_that_fills_the_gpu_is_checked():
    assert same_values(lambda: whole_grid(0))[1][-1] == 0
    assert "block (0, 0, 0), thread (0, 0, 0)" in message(lambda: whole_grid(-1))


@pytest.mark.gpu
def test_the_shared_memory_of_a_cluster_is_checked():
    if jk.device().capability < 90:
        pytest.skip("this GPU has no clusters")
    assert same_values(lambda: neighbours(0, 1))[::32].tolist() == [1, 0, 3, 2]
    assert "s[32], but `s` has 32 elements" in message(lambda: neighbours(1, 1))
    assert "in no shared variable" in message(lambda: neighbours(0, 2))


BULK = """__global__ void k(int* y) { asm volatile("cp.async.bulk.commit_group;"); *y = 1; }"""


@pytest.mark.parametrize("reason", ["only machine code", "uses TMA"])
def test_what_cannot_be_checked_runs_as_it_is_with_one_warning(reason):
    with jk.options(arch="sm_90a"):
        plain = jk.Module("__global__ void k(int* y) { *y = 1; }")
        k = jk.Module(BULK).k if "TMA" in reason else jk.load(plain.k.cubin).k

    def lowered(size):
        with jk.options(checked=True, arch="sm_90a"):
            traced = jax.jit(lambda: k(1, 1)(jk.out((size,), np.int32))).trace()
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    with pytest.warns(UserWarning, match=f"k runs unchecked, since it .*{reason}"):
        assert "jaxkern_report" not in lowered(1)
    with warnings.catch_warnings(action="error"):
        assert "jaxkern_launch" in lowered(2)


@pytest.mark.gpu
def test_an_unchecked_fault_points_to_the_option():
    code = """
        import time, jaxkern as jk
        cu = jk.Module("__global__ void k(int* y, long long i) { y[i] = 1; }")
        for index in 0, 2**40, 2**40:
            try:
                cu.k(1, 1)(jk.out((1,)), index)
            except Exception as error:
                print(error, flush=True)
            time.sleep(0.5)
    """
    assert "JAXKERN_CHECKED=1" in run_python(code, env={"JAXKERN_CHECKED": "0"}, check=False).stdout
