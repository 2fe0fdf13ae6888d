"""Circular convolution by FFT, `ifft(fft(x) * h)`, with its gradient.

XLA runs the product and the inverse's scale as passes of their own. Here both happen as the
forward transform stores its results, so the convolution makes two passes in place of four.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
// Multiplies by h, which repeats every `period` elements.
template <size_t period>
__device__ void multiply(size_t i, float2 v, const float2* h, float2* y) {
  float2 w = __ldg(&h[i % period]);  // A read-only load need not wait for the store before it.
  y[i] = make_float2(v.x * w.x - v.y * w.y, v.x * w.y + v.y * w.x);
}
""")


def times(h: jax.Array, x: jax.Array) -> jk.fft.Store:
    """Multiplies a transform of `x` by `h`."""
    return jk.fft.Store(cu.multiply[max(h.size, 1)], h, jk.out(x))


def reference(x: jax.Array, h: jax.Array) -> jax.Array:
    return jnp.fft.ifft(jnp.fft.fft(x) * h)


@jk.op(reference=reference, batch_argnames="x")
def convolve(x: jax.Array, h: jax.Array) -> jax.Array:
    """Filters the rows of complex64[rows, n] by the frequency response complex64[n]."""
    if x.ndim != 2 or h.shape != x.shape[1:]:
        raise ValueError(f"x must be [rows, n] and h [n], but are {x.shape} and {h.shape}.")
    return jk.fft.ifft(jk.fft.fft(x, norm="forward", store=times(h, x)), norm="forward")


def _backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both transforms are symmetric matrices, so transposing only reverses their order."""
    x, h = saved
    dx = jk.fft.fft(jk.fft.ifft(g, store=times(h, g)))
    return dx, jk.fft.ifft(g, store=times(jk.fft.fft(x), g)).sum(axis=0)


convolve.defvjp(lambda x, h: (convolve(x, h), (x, h)), _backward)


def main() -> None:
    x = jnp.asarray(
        np.random.default_rng(0).standard_normal((8, 512), np.float32).view("complex64")
    )
    echo = jnp.asarray(np.fft.fft(np.eye(256)[0] + 0.5 * np.eye(256)[40]), jnp.complex64)
    convolve.check(x, echo)
    heard = convolve(x, echo)

    @jax.jit
    def improve(h: jax.Array) -> jax.Array:
        slope = jax.grad(lambda h: jnp.sum(jnp.abs(convolve(x, h) - heard) ** 2))(h)
        return h - 0.01 * slope.conj()

    learnt = jax.lax.fori_loop(0, 60, lambda _, h: improve(h), jnp.zeros_like(echo))
    taps = np.abs(np.fft.ifft(learnt))
    delay = 1 + taps[1:].argmax()
    print(f"Learnt an echo of strength {taps[delay]:.2f} after {delay} samples.")


if __name__ == "__main__":
    main()
