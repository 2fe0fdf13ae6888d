"""A power spectrogram in one kernel, saved as spectrogram.png or to the path given.

cuFFT frames and windows the signal as it loads, and squares as it stores, so neither the
overlapping frames nor the complex spectrum ever exist in memory.
"""

import pathlib
import struct
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
template <int length, int hop>
__device__ float frame(size_t i, const float* signal, const float* window) {
  return signal[i / length * hop + i % length] * window[i % length];
}

__device__ void power(size_t i, float2 v, float* out) { out[i] = v.x * v.x + v.y * v.y; }
""")


def _frames(signal: jax.Array, window: jax.Array, hop: int) -> int:
    return max(0, (signal.size - window.size) // hop + 1)


def reference(signal: jax.Array, window: jax.Array, hop: int) -> jax.Array:
    starts = hop * jnp.arange(_frames(signal, window, hop))
    spectrum = jnp.fft.rfft(signal[starts[:, None] + jnp.arange(window.size)] * window)
    return spectrum.real**2 + spectrum.imag**2


@jk.op(static_argnames="hop", reference=reference)
def spectrogram(signal: jax.Array, window: jax.Array, hop: int) -> jax.Array:
    """The power of float32[samples] by time and frequency, in frames that start `hop` apart."""
    if signal.ndim != 1 or window.ndim != 1 or hop < 1:
        raise ValueError(f"Got a signal {signal.shape}, a window {window.shape} and hop {hop}.")
    frames, length = _frames(signal, window, hop), window.size
    load = jk.fft.Load(cu.frame[length, hop], signal, window, shape=(frames, length))
    return jk.fft.rfft(load, store=jk.fft.Store(cu.power, jk.out((frames, length // 2 + 1))))


def png(pixels: np.ndarray) -> bytes:
    """A grey picture of uint8[height, width]."""

    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">IIB4x", *pixels.shape[::-1], 8)
    rows = zlib.compress(np.pad(pixels, [(0, 0), (1, 0)]).tobytes())
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


def main(path: str = "spectrogram.png") -> None:
    t = np.arange(2**17) / 2**17
    sweep = np.sin(2 * np.pi * 30_000 * t**2)
    siren = np.sin(2 * np.pi * 40_000 * t + 300 * np.sin(30 * t))
    signal, window = jnp.float32(sweep + siren / 4), jnp.float32(np.hanning(1024))
    spectrogram.check(signal[:2048], window, hop=256)

    decibels = 10 * np.log10(np.asarray(spectrogram(signal, window, hop=256)) + 1e-12)
    brightness = np.clip(1 + (decibels - decibels.max()) / 80, 0, 1)
    pathlib.Path(path).write_bytes(png(np.uint8(255 * brightness.T[::-1])))
    print(f"Saved {decibels.shape[0]} frames of {decibels.shape[1]} frequencies to {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
