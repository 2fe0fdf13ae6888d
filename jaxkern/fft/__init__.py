"""Fourier transforms as in `jax.numpy.fft`, with CUDA callbacks fused into cuFFT.

A `Load` computes each element of the input, and a `Store` receives each element of the result.

Example:
    >>> cu = jk.Module("__device__ float ramp(size_t i, float slope) { return slope * i; }")
    >>> print(jk.fft.rfft(jk.fft.Load(cu.ramp, 2.0, shape=4)).real)
    [12. -4. -4.]
"""

from jaxkern.fft._api import fft as fft
from jaxkern.fft._api import fftn as fftn
from jaxkern.fft._api import ifft as ifft
from jaxkern.fft._api import ifftn as ifftn
from jaxkern.fft._api import irfft as irfft
from jaxkern.fft._api import irfftn as irfftn
from jaxkern.fft._api import rfft as rfft
from jaxkern.fft._api import rfftn as rfftn
from jaxkern.fft._request import Load as Load
from jaxkern.fft._request import Store as Store
