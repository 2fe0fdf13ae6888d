"""A module's variables are not state: every launch finds them as the source initialises them."""

import concurrent.futures

import jax
import jax.numpy as jnp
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

    run = jax.jit(lambda x: jax.lax.cond(x > 0, eight, jnp.negative, eight(x)))
    x = jnp.int32(0)
    launches, results = zip(*(gpu_launches(run, x) for _ in range(12)), strict=True)
    assert_array_equal(results, [16] * 12)
    assert min(launches) < 16, "a graph replays without the handler"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ADD_ONE)
def test_a_cubin_without_ptx_resets_its_variables(name):
    f, x = add_one(jk.load(cu[name].cubin)[name]), jnp.arange(4)
    assert_array_equal(jax.vmap(lambda x: f(jk.const(x)))(x), x + 1)
