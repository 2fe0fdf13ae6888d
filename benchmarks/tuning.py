"""Tuning.

`jk.tune` searches 48 configurations of a 2048^3 float32 matmul with empty caches. The rival
compiles each with `jax.jit` and times it for about 10 ms. The pick is then judged in a longer race
of all 48.
"""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.harness import Row, race

NEEDS = "gpu"
SIZE = 2048
CHOICES = {"bm": [64, 128], "bn": [64, 128], "bk": [8, 16, 32], "tm": [4, 8], "tn": [4, 8]}

SOURCE = r"""
template <int BM, int BN, int BK, int TM, int TN>
__global__ void __launch_bounds__(BM / TM * BN / TN)
matmul(const float* a, const float* b, float* c, int n, int k) {
  constexpr int kThreads = BM / TM * BN / TN;
  __shared__ float left[BK][BM + 4], right[BK][BN];
  a += blockIdx.y * BM * k, b += blockIdx.x * BN, c += blockIdx.y * BM * n + blockIdx.x * BN;
  int row = threadIdx.x / (BN / TN) * TM, column = threadIdx.x % (BN / TN) * TN;
  float sum[TM][TN] = {};
  for (int step = 0; step < k; step += BK) {
    for (int i = threadIdx.x; i < BM * BK; i += kThreads)
      left[i % BK][i / BK] = a[i / BK * k + step + i % BK];
    for (int i = threadIdx.x; i < BK * BN; i += kThreads)
      right[i / BN][i % BN] = b[(step + i / BN) * n + i % BN];
    __syncthreads();
#pragma unroll 4
    for (int s = 0; s < BK; ++s)
      for (int i = 0; i < TM; ++i)
        for (int j = 0; j < TN; ++j) sum[i][j] += left[s][row + i] * right[s][column + j];
    __syncthreads();
  }
  for (int i = 0; i < TM; ++i)
    for (int j = 0; j < TN; ++j) c[(row + i) * n + column + j] = sum[i][j];
}
"""


def fresh_matmul() -> Callable[..., jax.Array]:
    """A matmul of which no cache, ours or NVRTC's, has seen the source."""
    name = f"matmul_{os.urandom(4).hex()}"
    kernel = jk.Module(SOURCE.replace("matmul", name))[name]

    def matmul(a: jax.Array, b: jax.Array, bm: int, bn: int, bk: int, tm: int, tn: int) -> Any:
        (m, k), n = a.shape, b.shape[1]
        launch = kernel[bm, bn, bk, tm, tn]((n // bn, m // bm), bm // tm * bn // tn)
        return launch(a, b, jk.out((m, n)), n, k)

    return matmul


def one_by_one(configs: list[dict[str, int]], a: jax.Array, b: jax.Array) -> list[Any]:
    """Compiles each configuration and times it as briefly as one would by hand."""
    matmul, calls = fresh_matmul(), []
    for config in configs:
        calls.append(functools.partial(jax.jit(functools.partial(matmul, **config)), a, b))
        race(calls[-1], rounds=3, seconds=0.002)
    return calls


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def run() -> Iterator[Row]:
    left, right = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    a, b = jnp.asarray(left), jnp.asarray(right)
    configs = [dict(zip(CHOICES, v, strict=True)) for v in itertools.product(*CHOICES.values())]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAXKERN_CACHE_DIR=folder),
    ):
        matmul = fresh_matmul()
        cold, tuning = timed(jk.tune, matmul, a, b, **CHOICES)
        again, _ = timed(jk.tune, matmul, a, b, **CHOICES)
        serial, calls = timed(one_by_one, configs, a, b)
    careful = race(*calls, rounds=7, seconds=0.005)
    pick = configs.index(tuning.best)
    np.testing.assert_allclose(calls[pick](), left @ right, atol=1e-2)
    yield Row("Tuning 48 matmuls, cold", cold, "one after another", serial, target=3)
    yield Row("Tuning 48 matmuls again", again, "one after another", serial)
    yield Row("The tuner's pick", careful[pick], "exhaustive timing's", min(careful), 1 / 1.03)
