"""Runs the body of a kernel, for the interpreter's tests."""

import jax
import numpy as np
import pytest

import jaxkern as jk


def kernel(body, before=""):
    """A kernel `k(const int* x, int* y)` that has `t` and `b`. Its body starts on line 3."""
    head = " ".join(before.split("\n")) if "#" not in before else f"{before}\n#line 1\n"
    return jk.Module(
        f"{head} __global__ void k(const int* x, int* y) {{\n"
        "  int t = threadIdx.x, b = blockIdx.x;\n"
        f"{body}\n}}"
    ).k


def run(body, grid=1, block=64, shared=0, *, before="", size=None, x=None):
    """`y`, which starts as zeros, where `x` counts from zero. Each has an element a thread."""
    size = size or int(np.prod(grid) * np.prod(block))
    x = np.arange(size, dtype=np.int32) if x is None else np.asarray(x, np.int32)
    return np.asarray(kernel(body, before)(grid, block, shared)(x, jk.out((size,), fill=0)))


def fault(*args, **kwargs):
    """The message of the error that `run` raises."""
    with pytest.raises(jax.errors.JaxRuntimeError) as error:
        run(*args, **kwargs)
    return str(error.value)
