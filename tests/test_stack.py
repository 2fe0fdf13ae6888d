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
extern "C" __global__ void deep(int n, int* y) { *y = depth(n); }
extern "C" __global__ void flat(int n, int* y) {
  One one; Two two; One* volatile chosen = n ? &one : &two;
  *y = chosen->f();
}
"""
cu = jk.Module(SOURCE)


def lower(kernel):
    return cuda_hlo(lambda: kernel(1, 1)(np.int32(100), jk.out((), np.int32)))


@pytest.mark.parametrize("form", ["source", "ptx", "cubin"])
def test_only_a_recursive_kernel_is_warned_of(form, monkeypatch):
    monkeypatch.delenv("JAXKERN_STACK_BYTES")
    with jk.options(arch="sm_90a"):
        module = cu if form == "source" else jk.load(getattr(cu.deep, form))
    with pytest.warns(UserWarning, match="(?s)deep is recursive.*stack.*JAXKERN_STACK_BYTES"):
        lower(module.deep)
    assert "jaxkern_launch" in lower(cu.flat)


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
