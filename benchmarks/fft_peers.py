"""The transforms of benchmarks/fft.py in CuPy: by plain cuFFT, and with callbacks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cupy
import jax
from cupy.cuda import cufft

_MULTIPLY = """
__device__ void store(void* y, unsigned long long i, float2 v, void* h, void*) {
  float2 w = __ldg((float2*)h + i % LENGTH);
  ((float2*)y)[i] = make_float2(v.x * w.x - v.y * w.y, v.x * w.y + v.y * w.x);
}"""
# CuPy fails to plan with two callbacks of some names, such as `load` and `store`.
_FRAME = """
__device__ float frame_by_window(void* signal, unsigned long long i, void* window, void*) {
  return ((float*)signal)[i / 1024 * 256 + i % 1024] * ((float*)window)[i % 1024];
}"""
_POWER = """
__device__ void square_magnitude(void* y, unsigned long long i, float2 v, void*, void*) {
  ((float*)y)[i] = v.x * v.x + v.y * v.y;
}"""


class _Pending:
    """Lets the harness wait for CuPy as it does for JAX."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def block_until_ready(self) -> None:
        cupy.cuda.get_current_stream().synchronize()


def _plan(x: Any, transform: Callable[[Any], Any], **callbacks: Any) -> Any:
    """The plan that CuPy makes for `transform(x)`, to run without the cost of its lookup."""
    cache = cupy.fft.config.get_plan_cache()
    cache.clear()
    with cupy.fft.config.set_cufft_callbacks(cb_ver="jit", **callbacks):
        transform(x)
    ((_, node),) = cache
    return node.plan


def convolutions(x: jax.Array, h: jax.Array) -> list[Callable[[], _Pending]]:
    """The two transforms alone, and with the product as a callback."""
    rows, n = x.shape
    cx, ch = cupy.from_dlpack(x), cupy.from_dlpack(h) / n
    spectrum, y = cupy.empty_like(cx), cupy.empty_like(cx)
    plain = cufft.Plan1d(n, cufft.CUFFT_C2C, rows)
    source = _MULTIPLY.replace("LENGTH", str(n))
    fused = _plan(cx, cupy.fft.fft, cb_store=source, cb_store_name="store", cb_store_data=ch.data)

    def run(forward: Any, *held: Any) -> _Pending:  # A plan does not keep its callbacks' arrays.
        forward.fft(cx, spectrum, cufft.CUFFT_FORWARD)
        plain.fft(spectrum, y, cufft.CUFFT_INVERSE)
        return _Pending(y)

    return [functools.partial(run, plain), functools.partial(run, fused, ch)]


def spectrograms(signal: jax.Array, window: jax.Array, count: int) -> list[Callable[[], _Pending]]:
    """The transform of `count` frames alone, and with the framing and the power as callbacks."""
    n = window.size
    frames, weights = cupy.zeros((count, n), cupy.float32), cupy.from_dlpack(window)
    frames.ravel()[: signal.size] = cupy.from_dlpack(signal)
    y = cupy.empty((count, n // 2 + 1), cupy.complex64)
    plain = cufft.Plan1d(n, cufft.CUFFT_R2C, count)
    load = {"cb_load": _FRAME, "cb_load_name": "frame_by_window", "cb_load_data": weights.data}
    fused = _plan(frames, cupy.fft.rfft, cb_store=_POWER, cb_store_name="square_magnitude", **load)

    def run(plan: Any, *held: Any) -> _Pending:
        plan.fft(frames, y, cufft.CUFFT_FORWARD)
        return _Pending(y.view(cupy.float32).ravel()[: y.size].reshape(y.shape))

    return [functools.partial(run, plain), functools.partial(run, fused, weights)]
