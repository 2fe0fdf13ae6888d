"""A module's variables are not state: every launch finds them as the source initialises them."""

import concurrent.futures
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import gpu_launches

import jaxkern as jk

cu = jk.Module(r"""
__device__ int zero, five = 5, table[3] = {1, 2, 3}, other = 40;
__device__ int* cursor = table + 1;
__managed__ int managed = 7;
namespace { __device__ int __hidden = 2; }
__device__ __noinline__ int next(int* counter) { return ++*counter; }
extern "C" {
__global__ void zeroed(const int* x, int* y) { *y = *x + ++zero; }
__global__ void initialised(const int* x, int* y) { *y = *x + atomicAdd(&five, 3) - 4; }
__global__ void static_local(const int* x, int* y) { static int n = 9; *y = *x + ++n - 9; }
__global__ void addressed(const int* x, int* y) { *y = *x + (*cursor)++ - 1, cursor = &other; }
__global__ void in_managed(const int* x, int* y) { *y = *x + ++managed - 7; }
__global__ void through_call(const int* x, int* y) { *y = *x + next(&__hidden) - 2; }
__global__ void in_assembly(const int* x, int* y) {
  asm volatile("{ .global .u32 own = 1; atom.global.add.u32 %0, [own], 1; }" : "=r"(*y));
  *y += *x;
}
__global__ void both(int* y) { *y = 100 * ++five + ++table[2]; }
}""")
ADD_ONE = ["zeroed", "initialised", "static_local", "addressed", "in_managed", "through_call"]
ADD_ONE += ["in_assembly"]


def add_one(kernel):
    return lambda x: kernel(1, 1)(x, jk.out((), jnp.int32))


@pytest.mark.parametrize("name", ADD_ONE)
def test_a_written_variable_starts_afresh_in_every_launch(name, both_plans):
    f, x = add_one(cu[name]), jnp.arange(4)
    assert [f(x[0]), f(x[0])] == [1, 1]
    assert_array_equal(jax.lax.map(f, x), x + 1)
    assert_array_equal(jax.vmap(f)(x), x + 1)


def test_a_symbol_sets_the_start_of_one_written_variable_and_leaves_the_other(both_plans):
    def f(start):
        return cu.both(1, 1, symbols={"five": start})(jk.out(()))

    assert_array_equal(jax.vmap(f)(jnp.arange(3)), [104, 204, 304])
    assert [f(jnp.int32(7)), f(jnp.int32(7)), cu.both(1, 1)(jk.out(()))] == [804, 804, 604]


def test_concurrent_runs_of_one_executable_do_not_meet_in_a_variable(both_plans):
    x = jnp.arange(20)
    run = jax.jit(jax.vmap(add_one(cu.initialised))).lower(x).compile()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(run, [x] * 64)), [x + 1] * 64)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ADD_ONE)
def test_a_replayed_graph_resets_variables(name):
    def eight(x):
        for _ in range(8):
            x = add_one(cu[name])(x)
        return x

    run = jax.jit(lambda x: jax.lax.cond(x == 0, eight, jnp.negative, eight(x)))
    x = jnp.int32(0)
    launches = []
    for _ in range(12):
        count, y = gpu_launches(run, x)
        assert y.item() == 16
        launches.append(count)
        del y  # A buffer that moves would have the graph recorded again.
    assert min(launches) < 16, "a graph replays without the handler"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ADD_ONE)
def test_a_cubin_without_ptx_resets_its_variables(name):
    f, x = add_one(jk.load(cu[name].cubin)[name]), jnp.arange(4)
    assert_array_equal(jax.vmap(lambda x: f(jk.const(x)))(x), x + 1)


@pytest.mark.gpu
def test_an_export_with_a_plan_of_version_1_resets_its_variables_too():
    """It is a vmap of `*y = *x + ++n + ++*p`, where `n` starts at 0 and `p` points to a 5."""
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("the fixture holds machine code for sm_90a")
    jk.register()
    stored = (Path(__file__).parent / "fixtures/counter_v1.export").read_bytes()
    run, x = jax.jit(jax.export.deserialize(bytearray(stored)).call), jnp.arange(4)
    assert_array_equal([run(x), run(x)], [x + 7] * 2)


UNFILLED = jk.Module(r"""
__device__ float set_elsewhere, partly[4];
namespace ns { __constant__ float weights[4]; }  // weights = {1, 2, 3, 4} on the host
void upload(const float* host) { cudaMemcpyToSymbol(ns::weights, host, 16); }
__device__ float never_set;
__device__ const float table[4] = {1, 2, 3, 4};
__constant__ float none = 0, zeros[4] = {}, __align__(16) braces[4]{};
__device__ float zeroed = 0;
__device__ void set(float value) { set_elsewhere = value; }
__global__ void prepare(float value) { set(value), zeroed = value; }
__global__ void fetch(int i, float* y) { *y = set_elsewhere; }
__global__ void weigh(int i, float* y) { partly[i] = 1, *y = ns::weights[i] + partly[2]; }
__global__ void look_up(int i, float* y) { *y = table[i] + none + zeros[i] + braces[i] + sinf(i); }
__global__ void own(int i, float* y) { partly[i] = 5, *y = partly[0] + zeroed + never_set; }
""")


@pytest.mark.parametrize(("kernel", "name"), [("fetch", "set_elsewhere"), ("weigh", "ns::weights")])
def test_a_variable_that_nothing_fills_is_warned_of(kernel, name):
    with pytest.warns(
        UserWarning, match=f'(?s){kernel} reads `{name}`.*symbols={{"{name}"'
    ) as said:
        assert UNFILLED[kernel](1, 1)(0, jk.out(())) == 0
    assert len(said) == 1
    value = np.full(1 if kernel == "fetch" else 4, 7, np.float32)
    assert UNFILLED[kernel](1, 1, symbols={name: value})(0, jk.out(())) == 7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kernel", "expected"), [("look_up", 1), ("own", 5)])
def test_an_initialised_variable_or_the_kernel_s_own_is_not_warned_of(kernel, expected):
    assert UNFILLED[kernel](1, 1)(0, jk.out(())) == expected


@pytest.mark.parametrize(
    "filler",
    [
        "__global__ void f(int i) { v[i / 2].x += 1; }",
        "__global__ void f() { atomicAdd(&v[1].x, 1); }",
        "__global__ void f() { float2* p = v; p->x = 1; }",
        "void f(void** at) { cudaGetSymbolAddress(at, v); }",
    ],
)
def test_any_way_of_filling_counts_even_in_another_file(filler):
    header = "__device__ float2 v[2]; __global__ void k(float* y) { *y = v[1].x; }"
    module = jk.Module(f'#include "k.cuh"\n{filler}', headers={"k.cuh": header})
    with pytest.warns(UserWarning, match="k reads `v`"):
        jax.eval_shape(lambda: module.k(1, 1)(jk.out(())))
