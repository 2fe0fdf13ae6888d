"""Fourier transforms as in `jax.numpy.fft`, with CUDA callbacks fused into cuFFT."""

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
