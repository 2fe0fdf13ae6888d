"""The convolution and the spectrogram against NumPy."""

import struct
import zlib

import jax
import numpy as np
import pytest
from fft_support import assert_close, signal, wide

from examples import convolution, spectrogram


def test_the_convolution_and_its_gradients_match_the_circulant_matrix():
    x, g, taps = signal(3, 12), signal(3, 12, seed=1), wide(signal(12))
    y, back = jax.vjp(convolution.convolve, x, np.fft.fft(taps).astype(np.complex64))
    dx, dh = back(g)
    matrix = np.stack([np.roll(taps, shift) for shift in range(12)])
    assert_close(y, x @ matrix)
    assert_close(dx, g @ matrix.T)
    assert_close(dh, np.fft.ifft([np.sum(np.roll(wide(x), k, 1) * g) for k in range(12)]))


def test_the_convolution_example_learns_its_echo(capsys):
    convolution.main()
    assert "strength 0.50 after 40 samples" in capsys.readouterr().out


@pytest.mark.parametrize(("samples", "frames"), [(100, 13), (15, 1), (14, 0)])
def test_the_spectrogram_uses_every_whole_frame(samples, frames):
    x, window = signal(samples, dtype=np.float32), signal(15, dtype=np.float32, seed=1)
    rows = wide(x)[7 * np.arange(frames)[:, None] + np.arange(15)] * window
    assert_close(spectrogram.spectrogram(x, window, hop=7), np.abs(np.fft.rfft(rows)) ** 2)


def test_the_spectrogram_example_saves_a_picture_of_a_rising_tone(tmp_path):
    spectrogram.main(str(tmp_path / "s.png"))
    data = (tmp_path / "s.png").read_bytes()
    assert data.startswith(b"\x89PNG") and struct.unpack(">II", data[16:24]) == (509, 513)
    pixels = np.frombuffer(zlib.decompress(data[41:-16]), np.uint8).reshape(513, 510)
    rows = pixels[:, 1::100].argmax(axis=0)
    assert (np.diff(rows) < -50).all()
