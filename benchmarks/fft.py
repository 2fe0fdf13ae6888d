"""FFTs with fused callbacks.

The two FFT examples run against `jax.numpy.fft` and, where CuPy is installed, plain cuFFT and
CuPy's callbacks.

The convolution is `ifft(fft(x) * h)` over 256 MiB of complex64, in rows of 1,024 or 4,096. Its
floor is cuFFT's two transforms alone, with no product and no scale.

The spectrogram gives 256 MiB of power, from 131,072 frames of 1,024 samples that start 256 apart.
Its rival is the faster of two framings in `jax.numpy`: a gather, and four shifted reshapes side by
side. Its floor is cuFFT's transform of frames that already lie in memory, which moves more bytes.

CuPy runs the same callbacks through cuFFT's JIT interface, with the convolution's scale folded
into `h`. Temporary memory is XLA's count, which includes our work area but not that of XLA's FFT.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Row, race
from examples import convolution, spectrogram

NEEDS = "gpu"

LENGTH, HOP, FRAMES = 1024, 256, 2**17
PEERS = importlib.util.find_spec("cupy") and importlib.import_module("benchmarks.fft_peers")


def _check(found: Any, expected: jax.Array) -> None:
    error = jnp.abs(jnp.asarray(found) - expected).max() / jnp.abs(expected).max()
    assert error < 1e-5, error


def _convolution(n: int) -> Iterator[Row]:
    x = jax.random.normal(jax.random.key(0), (2**25 // n, n), jnp.complex64)
    h = jax.random.normal(jax.random.key(1), (n,), jnp.complex64)
    ours, rival = jax.jit(convolution.convolve), jax.jit(convolution.reference)

    peers = PEERS.convolutions(x, h) if PEERS else []
    for found in (ours(x, h), *(fused().array.get() for fused in peers[1:])):
        _check(found, rival(x, h))
    own, *others = race(lambda: ours(x, h), lambda: rival(x, h), *peers)
    rivals = [("jax.numpy", 1.7), ("plain cuFFT, the floor", 1 / 1.2), ("CuPy callbacks", None)]
    for seconds, (name, target) in zip(others, rivals, strict=False):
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

    peers = PEERS.spectrograms(*args, FRAMES) if PEERS else []
    for found in (ours(*args), reshapes(*args), *(fused().array.get() for fused in peers[1:])):
        _check(found, gather(*args))
    calls = [lambda form=form: form(*args) for form in (ours, gather, reshapes)]
    own, *times = race(*calls, *peers)
    name = "Power spectrogram, n = 1024, hop 256"
    yield Row(name, own, "jax.numpy", min(times[:2]), 1.4)
    rivals = "plain cuFFT, without framing", "CuPy callbacks"
    for rival, seconds in zip(rivals, times[2:], strict=False):
        yield Row(name, own, rival, seconds)
    held, *others = (f.memory_analysis().temp_size_in_bytes for f in (ours, gather, reshapes))
    yield Row(f"{name}: temporary memory", held, "jax.numpy", min(others), 2, unit="B")


def run() -> Iterator[Row]:
    for n in (1024, 4096):
        yield from _convolution(n)
    yield from _spectrogram()
