"""On the CPU, a kernel's mistakes become errors that say where they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import fault, kernel, run

import jaxkern as jk

pytestmark = pytest.mark.cpu


def test_an_overrun_names_the_kernel_line_block_thread_argument_element_and_size():
    message = fault("int i = b * 64 + t;\ny[i] = x[i + 1];", grid=3, size=150)
    assert "kernel k at source.cu:4, block (2, 0, 0), thread (21, 0, 0):" in message
    assert "line 4 | y[i] = x[i + 1];" in message
    assert "out-of-bounds read of 4 bytes at x[150], but `x` has 150 elements of int32" in message


def test_an_error_names_all_three_axes():
    body = "if (blockIdx.y == 2 && blockIdx.z == 1 && threadIdx.y == 3 && threadIdx.z) y[-1] = t;"
    assert "block (0, 2, 1), thread (0, 3, 1)" in fault(body, (2, 3, 2), (5, 4, 2))


FAULTS = {
    "y[t - 1] = 1;": "out-of-bounds write of 4 bytes at y[-1]",
    "y[t - 1u] = 1;": "write of 4 bytes at y[4294967295]",
    "atomicAdd(y + 64, 1);": "out-of-bounds atomic write of 4 bytes at y[64]",
    "y[t] = ((const char*)x)[256 + t];": "read of 1 byte at x[64]",
    "*(int4*)(y + 1) = {t, t, t, t};": "misaligned write of 16 bytes at y[1]",
    "y[t] = *(const int*)((const char*)x + x[2]);": "misaligned read of 4 bytes at x[0] plus 2",
    "const_cast<int*>(x)[t + 3] = 1;": "write to an input: write of 4 bytes at x[3]",
    "atomicMax(const_cast<int*>(x), t);": "write to an input",
    "y[t] = ((int*)(size_t)x[0])[t];": "null pointer",
    "*(int*)(0x7f0000001000 + x[0]) = 1;": "wild pointer: 0x7f0000001000",
    "y[t] = x[(long long)x[1] << 38];": "wild pointer",
    """__shared__ int p[64], q[64]; p[t] = q[t] = t; __syncthreads();
    y[t] = p[x[1] << 20] + q[x[0]];""": "in no shared variable",
    "*(int*)((-1ll << 50) * x[1]) = 1;": "wild pointer",
    "__shared__ float tile[8][4]; tile[0][t] = t; __syncthreads(); y[t] = tile[1][1];": (
        "tile[32], but `tile` has 32 elements of 4 bytes (128 bytes of shared memory)"
    ),
    "extern __shared__ float rest[]; rest[t] = 1;": "and `shared` in the launch",
    "int a[5]; for (int i = 0; i < 5; ++i) a[i] = x[i]; y[t] = a[t];": "byte 20 of local memory",
    "y[t] = table[t];": "table[4], but `table` has 4 elements of 4 bytes (16 bytes of constant",
    "counts[t] = 1;": "counts[3], but `counts` has 3 elements",
    "y[t] = *escape(t);": "local memory of a function that has returned",
    "assert(x[t] < 40);": "(40, 0, 0):\n    line 3 | assert(x[t] < 40);\n  assertion `x[t] < 40`",
    "if (t == 9) __trap();": "trap",
    "y[t] = ((int (*)(int))(size_t)x[t])(t);": "null function pointer",
    "y[t] = ((int (*)(int))x)(t);": "wild function pointer",
    "y[t] = descend(x[1]);": "stack overflow",
    "int* p = (int*)malloc(8); p[x[2]] = t; y[t] = *p;": "byte 8 of a block from malloc",
    "volatile int* p = (int*)malloc(8); free((int*)p); y[t] = *p;": "has been freed",
    "free(y);": "not from malloc",
    'printf("%s", (const char*)(y + 64));': "out-of-bounds read of 1 byte at y[64]",
    "y[t] = __shfl_sync(0xffff, t, 0);": "lane 16 executes __shfl_sync with the mask 0xffff",
    "if (t % 2) { y[t] = 1; __syncthreads(); y[0] = x[t]; } "
    'else asm volatile("bar.sync 0; // another");': "wait at different barrier 0 instructions",
    'asm volatile("bar.sync %0;" :: "r"(x[16]));': "invalid barrier 16",
}
HELPERS = """
__constant__ int table[4] = {1, 2, 3, 4};
__device__ int counts[3];
__device__ __noinline__ int* pass(int* p) { return p + blockIdx.x; }
__device__ __noinline__ int* escape(int t) { int a[2] = {t, t}; return pass(a); }
__device__ int descend(int n) { return n ? descend(n + 1) * 3 % n : 0; }
"""


@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_is_described(body):
    assert FAULTS[body] in fault(body, before=HELPERS)


def test_a_fault_inside_a_library_names_the_users_line():
    body = "\ny[t] = __ldg(x + 64);"
    assert "source.cu:4" in fault(body)


def test_a_deadlock_lists_who_waits_where():
    message = fault("if (t < 16) y[t] = __shfl_sync(~0u, t, 0);\n__syncthreads();")
    assert "deadlock" in message
    assert (
        "16 from thread (0, 0, 0) on wait in __shfl_sync with mask 0xffffffff at source.cu:3"
        in message
    )
    assert "48 from thread (16, 0, 0) on wait in barrier 0 at source.cu:4" in message


def test_barriers_that_never_fill_are_a_deadlock():
    assert "deadlock" in fault('if (t < 32) asm volatile("bar.sync 1, 64;"); __syncthreads();')


def test_reaching_into_the_next_example_is_out_of_bounds():
    k = kernel("y[t] = x[t + (x[0] == 20)];")
    xs = np.arange(24, dtype=np.int32).reshape(6, 4)
    with pytest.raises(jax.errors.JaxRuntimeError) as error:
        jax.vmap(lambda x: k(1, 4)(x, jk.out(x)))(xs).block_until_ready()
    assert "vmap example 5" in str(error.value)
    assert "x[4], but `x` has 4 elements of int32 in each example" in str(error.value)


def test_an_input_keeps_its_value_and_the_process_goes_on_after_a_fault():
    x = jnp.arange(4)
    with pytest.raises(jax.errors.JaxRuntimeError, match="write to an input"):
        kernel("((int*)x)[t] = 9;")(1, 4)(x, jk.out(x)).block_until_ready()
    assert x.tolist() == [0, 1, 2, 3] == run("y[t] = x[t];", block=4).tolist()


def test_the_first_fault_is_the_same_on_every_run():
    body = """int s = 0; for (int i = 0; i < (b < 300 ? 200 : 1); ++i) s += x[i];
      y[b < 299 ? b : -b] = s;"""
    assert all("y[-299]" in fault(body, grid=600) for _ in range(5))


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn"]
)
def test_what_a_kernel_leaves_unwritten_is_nan(dtype, x64):
    cu = jk.Module("""__global__ void k(void* out, char* scratch, char* copied, char* shared) {
      __shared__ char s[32];
      if (blockIdx.x) s[blockIdx.x] = 0;
      for (int i = 0; i < 32; ++i) copied[i] = scratch[i], shared[i] = s[i];
    }""")
    count = 32 // jnp.dtype(dtype).itemsize
    byte = jk.out((32,), jnp.int8)
    out, copied, shared = cu.k(1, 1)(jk.out((count,), dtype), jk.scratch((32,)), byte, byte)
    assert np.isnan(np.asarray(out)).all()
    assert np.isnan(np.asarray(shared).view(dtype)).all()
    assert (np.asarray(copied) == 127).all()


def test_unwritten_bools_stay_valid():
    cu = jk.Module("__global__ void k(bool* y) {}")
    assert np.asarray(cu.k(1, 1)(jk.out((3,)))).view(np.uint8).tolist() == [1, 1, 1]


REFUSED = {
    'asm volatile("pmevent 1;");': "`pmevent` at source.cu:3 is not implemented",
    'asm volatile("ld.mmio.relaxed.sys.u32 %0, [%1];" : "=r"(y[t]) : "l"(x));': "modifier .mmio",
    'asm volatile("mov.u32 %0, %%pm0;" : "=r"(y[t]));': "reads %pm0",
    "y[t] = tex1Dfetch<int>(x[0], t);": "`tex.1d",
    'asm volatile("barrier.cluster.arrive;");': "needs a GPU",
    'asm volatile("mov.u32 %0, %%envreg1;" : "=r"(y[t]));': "grid-wide synchronisation",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_is_not_implemented_is_refused_by_name(body):
    with pytest.raises(jk.CompileError) as error:
        run(body)
    message = str(error.value)
    assert REFUSED[body] in message and f"line 3 | {body}" in message
    assert "`reference`" in message and "use_reference" in message


def test_a_kernel_runs_beside_one_that_is_refused():
    before = '__global__ void other() { asm volatile("pmevent 1;"); }'
    assert run("y[t] = 7;", block=2, before=before).tolist() == [7, 7]
