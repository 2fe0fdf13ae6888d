"""A missing barrier is an error on the CPU, and correct ways to share memory are not."""

import numpy as np
import pytest
from kernels import fault, run

T = np.arange(64)
S = "__shared__ int s[64]; "
COPY = """asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
  :: "r"((unsigned)__cvta_generic_to_shared(s + t)), "l"(x + t) : "memory");"""
WAIT = 'asm volatile("cp.async.wait_all;" ::: "memory");'


@pytest.mark.cpu
def test_a_race_names_both_threads_and_both_lines():
    message = fault(S + "s[t] = x[t];\ny[t] = s[63 - t];")
    assert "kernel k at source.cu:3, block (0, 0, 0), thread (32, 0, 0)" in message
    assert "writes s[32], which thread (31, 0, 0) read at source.cu:4" in message
    assert "Put __syncthreads() between" in message


RACES = {
    "read after write": "if (t == 0) s[x[0]] = 5; y[t] = s[x[0]];",
    "write after read": "s[t] = t; __syncthreads(); y[t] = s[63 - t]; s[t] = -1 - x[t];",
    "write after a broadcast": "s[t] = t; __syncthreads(); y[t] = s[x[1]]; if (t == 63) s[1] = 7;",
    "two writes": "s[t / 2] = t; __syncthreads(); y[t] = s[0];",
    "within a warp": "s[t] = t; y[t] = s[t ^ 1];",
    "a warp's barrier for two warps": "s[t] = t; __syncwarp(); y[t] = s[t ^ 32];",
    "half a warp's barrier": "s[t] = t; __syncwarp(0xffff << (t & 16)); y[t] = s[t ^ 16];",
    "atomics on what is being zeroed": """s[t] = 0; atomicAdd(s + 63 - t, 1);
      __syncthreads(); y[t] = s[t];""",
    "a read of what atomics change": "s[t] = 0; __syncthreads(); atomicAdd(s, 1); y[t] = s[x[0]];",
    "the last steps of a tree": """s[t] = t; __syncthreads();
      for (int d = 32; d; d /= 2) if (t < d) s[t] += s[t + d]; y[t] = s[t];""",
    "a loop's second barrier": """for (int i = 0; i < x[3]; ++i) {
      s[t] = t + i; __syncthreads(); y[t] += s[63 - t]; }""",
    "a barrier of other warps": """s[t] = t;
      asm volatile("bar.sync %0, 32;" :: "r"(1 + t / 32) : "memory"); y[t] = s[63 - t];""",
    "bytes": "((char*)s)[t] = t; y[t] = ((char*)s)[63 - t];",
    "vectors": "if (t < 16) ((int4*)s)[t] = {t, t, t, t}; y[t] = s[t];",
    "a generic pointer": "int* p = x[1] ? s : y; p[t] = t; y[t] = p[63 - t];",
    "a copy that is not awaited": COPY + "__syncthreads(); y[t] = s[t];",
    "a copy that only its thread awaits": COPY + WAIT + "y[t] = s[63 - t];",
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", RACES)
def test_a_race_is_found(name):
    assert "race in shared memory" in fault("__align__(16) " + S + RACES[name])


CORRECT = {
    "a barrier": ("s[t] = t; __syncthreads(); y[t] = s[63 - t];", 63 - T),
    "a warp's barrier": ("s[t] = t; __syncwarp(); y[t] = s[t ^ 1];", T ^ 1),
    "half a warp's barrier": ("s[t] = t; __syncwarp(0xffff << (t & 16)); y[t] = s[t ^ 8];", T ^ 8),
    "a chain of partial barriers": (
        """s[t] = t; __syncwarp(3 << (t & 30)); __syncwarp(5 << (t & 29)); y[t] = s[t ^ 3];""",
        T ^ 3,
    ),
    "neighbouring bytes": (
        "((char*)s)[t] = t; y[t] = ((char*)s)[x[t]]; __syncthreads(); y[t] += ((char*)s)[t ^ 1];",
        T + (T ^ 1),
    ),
    "the same value from all": ("s[x[0]] = 5; y[t] = s[x[t] / 64];", 5 + 0 * T),
    "a flag that any may raise": (
        "if (!t) s[0] = 0; __syncthreads(); if (t % 3) s[0] = 1; __syncthreads(); y[t] = s[0];",
        1 + 0 * T,
    ),
    "threads that exit": (
        "s[t] = t; if (t > 40) return; __syncthreads(); y[t] = s[40 - t];",
        (40 - T) * (T <= 40),
    ),
    "a volatile warp": (
        """s[t] = t; __syncthreads(); volatile int* v = s;
        if (t < 32) for (int d = 32; d; d /= 2) v[t] += v[t + d]; if (!t) y[0] = s[0];""",
        T.sum() * (T == 0),
    ),
    "a producer's named barrier": (
        """if (t >= 32) { s[t] = t; asm volatile("bar.arrive 1, 64;" ::: "memory"); }
        else { asm volatile("bar.sync 1, 64;" ::: "memory"); y[t] = s[t + 32]; }""",
        (T + 32) * (T < 32),
    ),
    "a flag and fences": (
        """__shared__ volatile int ready; if (!t) ready = 0; __syncthreads();
        if (t >= 32) { s[t] = t; __syncwarp(); if (t == 40) { __threadfence_block(); ready = 1; } }
        else { while (!ready); __threadfence_block(); y[t] = s[t + 32]; }""",
        (T + 32) * (T < 32),
    ),
    "a spin lock": (
        """s[t] = 0; __syncthreads(); while (atomicCAS(s, 0, 1)); __threadfence_block();
        s[x[1]] += t; __threadfence_block(); atomicExch(s, 0); __syncthreads(); y[t] = s[1];""",
        T.sum() + 0 * T,
    ),
    "the usual loop around atomicCAS": (
        """s[t] = 0; __syncthreads(); int* p = s + t % 2; int old = *p, assumed;
        do old = atomicCAS(p, assumed = old, old + t); while (old != assumed);
        __syncthreads(); y[t] = s[0] + s[1];""",
        T.sum() + 0 * T,
    ),
    "a look before an atomic": (
        """s[t] = 0; __syncthreads(); if (t > s[3]) atomicMax(s + 3, t);
        __syncthreads(); y[t] = s[3];""",
        63 + 0 * T,
    ),
    "the last to arrive": (
        """__shared__ int count; if (!t) count = 0; __syncthreads();
        s[t] = t; __threadfence_block();
        if (atomicAdd(&count, 1) == 63) { __threadfence_block(); for (int v : s) y[0] += v; }""",
        T.sum() * (T == 0),
    ),
    "an asynchronous copy": (COPY + WAIT + "__syncthreads(); y[t] = s[63 - t];", 63 - T),
    "more accesses than a stamp can count": (
        """s[t] = 0; for (int i = 0; i < 150000; ++i) { s[t] += 1; __syncwarp(); y[t] = s[t ^ 1];
        __syncwarp(); }""",
        150000 + 0 * T,
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_sharing_raises_no_alarm(name):
    body, expected = CORRECT[name]
    np.testing.assert_array_equal(run(S + body), expected)


def test_a_libcudacxx_barrier_orders_its_threads_and_their_copies():
    body = """
      __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
      if (!t) init(&barrier, 64);
      __syncthreads();
      for (int round = 0; round < 3; ++round) {
        cuda::memcpy_async(s + t, x + (t + round) % 64, cuda::aligned_size_t<4>(4), barrier);
        barrier.arrive_and_wait();
        y[t] += s[63 - t];
        barrier.arrive_and_wait();
      }"""
    expected = sum((63 - T + turn) % 64 for turn in range(3))
    np.testing.assert_array_equal(run(S + body, before="#include <cuda/barrier>"), expected)


@pytest.mark.cpu
def test_the_check_can_be_relaxed(monkeypatch):
    monkeypatch.setenv("JAXKERN_CPU_RACES", "warps")
    np.testing.assert_array_equal(run(S + RACES["within a warp"]), T ^ 1)
    assert "race" in fault(S + RACES["read after write"])
    monkeypatch.setenv("JAXKERN_CPU_RACES", "off")
    assert run(S + RACES["read after write"])[0] == 5
    monkeypatch.setenv("JAXKERN_CPU_RACES", "no")
    assert "Set it to threads, warps or off" in fault(S + RACES["read after write"])
