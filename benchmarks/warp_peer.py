"""Warp's derived gradients of four kernels of `derivatives`, written again in its language."""

from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp


@wp.kernel
def swish(x: wp.array(dtype=float), y: wp.array(dtype=float)) -> None:
    i = wp.tid()
    y[i] = x[i] / (1.0 + wp.exp(-x[i]))


@wp.kernel
def gather(
    table: wp.array2d(dtype=float), rows: wp.array(dtype=int), y: wp.array2d(dtype=float)
) -> None:
    r, c = wp.tid()
    y[r, c] = table[rows[r], c]


@wp.kernel
def potential(
    p: wp.array(dtype=wp.vec4), q: wp.array(dtype=wp.vec4), y: wp.array(dtype=float)
) -> None:
    i = wp.tid()
    a = p[i]
    total = float(0)
    for j in range(q.shape[0]):
        b = q[j]
        d = wp.vec3(a[0] - b[0], a[1] - b[1], a[2] - b[2])
        total += b[3] / wp.sqrt(wp.dot(d, d) + 0.01)
    y[i] = total


@wp.kernel
def laplace(u: wp.array2d(dtype=float), y: wp.array2d(dtype=float)) -> None:
    r, c = wp.tid()
    total = -4.0 * u[r, c]
    if c > 0:
        total += u[r, c - 1]
    if c + 1 < u.shape[1]:
        total += u[r, c + 1]
    if r > 0:
        total += u[r - 1, c]
    if r + 1 < u.shape[0]:
        total += u[r + 1, c]
    y[r, c] = total


KERNELS = {
    "A map, swish": swish,
    "A gather of rows": gather,
    "A pairwise sum, in each thread's own point": potential,
    "A 5-point stencil": laplace,
}


class Gradient:
    """The cotangent of a kernel's first argument, as its adjoint launch adds it to zeros."""

    def __init__(self, name: str, g: Any, *args: Any) -> None:
        kernel = KERNELS[name]
        pairs = zip((*args, g), kernel.adj.args, strict=True)
        *inputs, output = (wp.array(np.asarray(x), dtype=arg.type.dtype) for x, arg in pairs)
        output = wp.array(
            output.numpy(), float, requires_grad=True, retain_grad=True
        )  # Or it is zeroed.
        self.found = wp.zeros_like(inputs[0])
        adjoints = [self.found, *[None] * (len(inputs) - 1)]
        self._launch: Callable[[], Any] = lambda: wp.launch(
            kernel, output.shape, inputs, [output], adjoints, [output], adjoint=True
        )

    def __call__(self) -> "Gradient":
        self.found.zero_()
        self._launch()
        return self

    def block_until_ready(self) -> "Gradient":
        wp.synchronize()
        return self
