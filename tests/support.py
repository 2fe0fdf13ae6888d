"""Helpers that several test files share."""

import os
import subprocess
import sys
import textwrap

import numpy as np


def run_python(code, *args, env=None, check=True):
    """Runs `code` in a fresh process, with more environment variables."""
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
