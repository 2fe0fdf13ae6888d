"""Under `checked=True` a GPU reports a kernel's fault as the interpreter does, and goes on.

Without a GPU, the interpreter runs the guarded PTX in its place.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from checked_support import (
    FAULTS,
    SOUND,
    TILES,
    checking,
    launch,
    message,
    same_message,
    same_values,
)
from kernels import kernel

import jaxkern as jk

pytestmark = pytest.mark.no_sanitizer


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


@pytest.mark.parametrize("pointer", ["x", "(x[1] ? x : y)", "own[x[2]]", "common"])
def test_an_index_that_lands_in_another_array_is_out_of_bounds(pointer):
    cu = jk.Module(f"""__global__ void k(const int* x, int* y) {{
      __shared__ volatile int halves[2];
      __shared__ const int* volatile common;
      const int* own[] = {{y, y, x, y, x}};
      halves[0] = y - x, halves[1] = (y - x) >> 32, common = x;
      *y = {pointer}[(long long)halves[1] << 32 | unsigned(halves[0])];
    }}""")
    found = message(lambda: cu.k(1, 1)(np.arange(4, dtype=np.int32), jk.out((4,))))
    assert "out-of-bounds read" in found and "x[" in found.splitlines()[-1]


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
