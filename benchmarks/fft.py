"""FFTs with fused callbacks.

The two FFT examples run against `jax.numpy.fft`, plain cuFFT and CuPy's callbacks.

The convolution is `ifft(fft(x) * h)` over 256 MiB of complex64, in rows of 1,024 or 4,096. Its
floor is cuFFT's two transforms alone, with no product and no scale.

The spectrogram gives 256 MiB of power, from 131,072 frames of 1,024 samples that start 256 apart.
Its rival is the faster of two framings in `jax.numpy`: a gather, and four shifted reshapes side by
side. Its floor is cuFFT's transform of frames that already lie in memory, which moves more bytes.

CuPy runs the same callbacks through cuFFT's JIT interface, with the convolution's scale folded
into `h`. Temporary memory is XLA's count, which includes our work area but not that of XLA's FFT.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import cupy
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Row, race
from examples import convolution, spectrogram

NEEDS = "gpu"

LENGTH, HOP, FRAMES = 1024, 256, 2**17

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


def _check(found: Any, expected: jax.Array) -> None:
    error = jnp.abs(jnp.asarray(found) - expected).max() / jnp.abs(expected).max()
    assert error < 1e-5, error


def _cupy_plan(x: Any, transform: Callable[[Any], Any], **callbacks: Any) -> Any:
    """The plan that CuPy makes for `transform(x)`, to run without the cost of its lookup."""
    cache = cupy.fft.config.get_plan_cache()
    cache.clear()
    with cupy.fft.config.set_cufft_callbacks(cb_ver="jit", **callbacks):
        transform(x)
    ((_, node),) = cache
    return node.plan


def _convolution(n: int) -> Iterator[Row]:
    x = jax.random.normal(jax.random.key(0), (2**25 // n, n), jnp.complex64)
    h = jax.random.normal(jax.random.key(1), (n,), jnp.complex64)
    ours, rival = jax.jit(convolution.convolve), jax.jit(convolution.reference)

    cx, ch = cupy.from_dlpack(x), cupy.from_dlpack(h) / n
    spectrum, y = cupy.empty_like(cx), cupy.empty_like(cx)
    plain = cupy.cuda.cufft.Plan1d(n, cupy.cuda.cufft.CUFFT_C2C, len(x))
    source = _MULTIPLY.replace("LENGTH", str(n))
    fused = _cupy_plan(
        cx, cupy.fft.fft, cb_store=source, cb_store_name="store", cb_store_data=ch.data
    )

    def in_cupy(forward: Any) -> _Pending:
        forward.fft(cx, spectrum, cupy.cuda.cufft.CUFFT_FORWARD)
        plain.fft(spectrum, y, cupy.cuda.cufft.CUFFT_INVERSE)
        return _Pending(y)

    _check(ours(x, h), rival(x, h))
    _check(in_cupy(fused).array.get(), rival(x, h))
    own, *others = race(
        lambda: ours(x, h), lambda: rival(x, h), lambda: in_cupy(plain), lambda: in_cupy(fused)
    )
    rivals = [("jax.numpy", 1.7), ("plain cuFFT, the floor", 1 / 1.2), ("CuPy callbacks", None)]
    for seconds, (name, target) in zip(others, rivals, strict=True):
        yield Row(f"FFT convolution, n = {n}", own, name, seconds, target)


def _by_reshapes(signal: jax.Array, window: jax.Array) -> jax.Array:
    hops = signal.reshape(-1, HOP)
    frames = jnp.concatenate([hops[k : k + FRAMES] for k in range(LENGTH // HOP)], axis=1)
    spectrum = jnp.fft.rfft(frames * window)
    return spectrum.real**2 + spectrum.imag**2


def _spectrogram() -> Iterator[Row]:
    signal = jax.random.normal(jax.random.key(2), ((FRAMES - 1) * HOP + LENGTH,))
    args = signal, jnp.asarray(np.hanning(LENGTH), jnp.float32)
    forms = [
        lambda *args: spectrogram.spectrogram(*args, hop=HOP),
        lambda *args: spectrogram.reference(*args, hop=HOP),
        _by_reshapes,
    ]
    ours, gather, reshapes = (jax.jit(form).lower(*args).compile() for form in forms)

    frames, window = cupy.zeros((FRAMES, LENGTH), cupy.float32), cupy.from_dlpack(args[1])
    frames.ravel()[: signal.size] = cupy.from_dlpack(signal)
    y = cupy.empty((FRAMES, LENGTH // 2 + 1), cupy.complex64)
    plain = cupy.cuda.cufft.Plan1d(LENGTH, cupy.cuda.cufft.CUFFT_R2C, FRAMES)
    load = {"cb_load": _FRAME, "cb_load_name": "frame_by_window", "cb_load_data": window.data}
    fused = _cupy_plan(
        frames, cupy.fft.rfft, cb_store=_POWER, cb_store_name="square_magnitude", **load
    )

    def in_cupy(plan: Any) -> _Pending:
        plan.fft(frames, y, cupy.cuda.cufft.CUFFT_FORWARD)
        return _Pending(y.view(cupy.float32).ravel()[: y.size].reshape(y.shape))

    for found in (ours(*args), reshapes(*args), in_cupy(fused).array.get()):
        _check(found, gather(*args))
    own, *rivals, floor, peer = race(
        *(lambda form=form: form(*args) for form in (ours, gather, reshapes)),
        lambda: in_cupy(plain),
        lambda: in_cupy(fused),
    )
    name = "Power spectrogram, n = 1024, hop 256"
    yield Row(name, own, "jax.numpy", min(rivals), 1.4)
    yield Row(name, own, "plain cuFFT, without framing", floor)
    yield Row(name, own, "CuPy callbacks", peer)
    held, *others = (f.memory_analysis().temp_size_in_bytes for f in (ours, gather, reshapes))
    yield Row(f"{name}: temporary memory", held, "jax.numpy", min(others), 2, unit="B")


def run() -> Iterator[Row]:
    for n in (1024, 4096):
        yield from _convolution(n)
    yield from _spectrogram()
