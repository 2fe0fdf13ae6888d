"""Helpers that several test files share."""

import os
import subprocess
import sys
import textwrap

import jax
import jaxkern._native
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._launch.launch import rehearsing


def run_python(code, *args, env=None, check=True):
    """Runs `code` in a fresh process, with more environment variables."""
    if "JAXKERN_TESTS_SANITIZED" in os.environ:
        pytest.skip("a second process that uses the GPU hangs under compute-sanitizer")
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def cuda_hlo(function, *args, arch="sm_90a"):
    """The StableHLO of `function` for a GPU, which needs none."""
    with jk.options(arch=arch, checked=False):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def gpu_launches(function, *args):
    """How many kernels the handler launches for one call, and the call's result.

    On the CPU the call is rehearsed: the interpreter follows the plan that a GPU would get.
    """
    before = jaxkern._native.launch_count()
    with rehearsing(jax.default_backend() == "cpu"):
        result = jax.block_until_ready(function(*args))
    return jaxkern._native.launch_count() - before, result
