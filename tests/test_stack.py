"""Recursion on a GPU gets the stack that the user asks for, or else a warning."""

import numpy as np
import pytest
from support import cuda_hlo, run_python

import jaxkern as jk

SOURCE = r"""
__device__ __noinline__ int depth(int n) {
  volatile int kept[16];
  kept[n % 16] = 1;
  return n ? depth(n - 1) + kept[n % 16] : 0;
}
struct One { __device__ virtual int f() { return 1; } };
struct Two : One { __device__ int f() { return 2; } };
__device__ __noinline__ int ping(int n);
__device__ __noinline__ int pong(int n) { return n ? ping(n - 1) * ping(n / 2) : 2; }
__device__ __noinline__ int ping(int n) { return n ? pong(n - 1) - pong(n / 2) : 1; }
struct Node { Node* volatile next; __device__ virtual int f(int n); };
__device__ int Node::f(int n) { return n ? 3 * next->f(n - 1) : 1; }
extern "C" __global__ void mutual(int n, int* y) { *y = ping(n); }
extern "C" __global__ void virtually(int n, int* y) { Node a; a.next = &a; *y = a.next->f(n); }
extern "C" __global__ void deep(int n, int* y) { *y = depth(n); }
extern "C" __global__ void flat(int n, int* y) {
  One one; Two two; One* volatile chosen = n ? &one : &two;
  *y = chosen->f();
}
"""
cu = jk.Module(SOURCE)


def lower(kernel):
    return cuda_hlo(lambda: kernel(1, 1)(np.int32(100), jk.out((), np.int32)))


@pytest.mark.parametrize("name", ["deep", "mutual", "virtually"])
def test_only_a_recursive_kernel_is_warned_of(name, monkeypatch):
    monkeypatch.delenv("JAXKERN_STACK_BYTES")
    with pytest.warns(UserWarning, match=f"(?s){name} may recurse.*stack.*JAXKERN_STACK_BYTES"):
        lower(cu[name])
    assert "jaxkern_launch" in lower(cu.flat)


def test_a_cubin_without_ptx_is_warned_of_if_its_compiler_marked_it(monkeypatch):
    monkeypatch.delenv("JAXKERN_STACK_BYTES")
    with jk.options(arch="sm_90a"):
        if "cannot be statically determined" not in cu.deep.log:
            pytest.skip("this ptxas does not mark recursion")
        module = jk.load(cu.deep.cubin)
    with pytest.warns(UserWarning, match="deep may recurse"):
        lower(module.deep)


def test_the_size_goes_into_the_program(monkeypatch):
    programs = set()
    for size in "1024", "8192":
        monkeypatch.setenv("JAXKERN_STACK_BYTES", size)
        programs.add(lower(jk.Module(SOURCE).deep))
    assert len(programs) == 2


@pytest.mark.parametrize("size", ["8K", "-1", "0", "1048576"])
def test_a_size_that_no_gpu_gives_is_refused(size, monkeypatch):
    monkeypatch.setenv("JAXKERN_STACK_BYTES", size)
    with pytest.raises(jk.ArgumentError, match="JAXKERN_STACK_BYTES must be a number of bytes"):
        lower(jk.Module(SOURCE).deep)


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_deep_recursion_runs_with_the_stack_that_was_asked_for():
    code = f"import jaxkern as jk; print(jk.Module({SOURCE!r}).deep(1, 1)(50, jk.out(())))"
    assert run_python(code, env={"JAXKERN_STACK_BYTES": "8192"}).stdout.strip() == "50"
