"""Varied kernels, each with arguments and an answer from NumPy."""

from . import arrays, calls, libraries, matrices, numbers, teamwork  # noqa: F401
from .base import CORPUS as CORPUS
