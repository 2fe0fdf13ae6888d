"""Trains an Equinox model whose RMS norm is a CUDA kernel, data-parallel over all devices.

The same model with a plain JAX norm is trained beside it. Needs `pip install equinox optax`.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk

cu = jk.Module(r"""
__device__ float warp_sum(float value) {
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

// One warp for each row.
__global__ void forward(const float* x, const float* gain, float* y, float* scale, int width) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += 32) sum += x[i] * x[i];
  float s = rsqrtf(warp_sum(sum) / width + 1e-6f);
  for (int i = threadIdx.x; i < width; i += 32) y[i] = x[i] * s * gain[i];
  if (threadIdx.x == 0) scale[blockIdx.x] = s;
}

__global__ void backward(const float* x, const float* gain, const float* scale, const float* dy,
                         float* dx, float* dgain, int width) {
  x += blockIdx.x * width, dy += blockIdx.x * width, dx += blockIdx.x * width;
  float s = scale[blockIdx.x], sum = 0;
  for (int i = threadIdx.x; i < width; i += 32) sum += dy[i] * gain[i] * x[i];
  float along_x = warp_sum(sum) * s * s / width;
  for (int i = threadIdx.x; i < width; i += 32) {
    dx[i] = s * (dy[i] * gain[i] - x[i] * along_x);
    atomicAdd(dgain + i, dy[i] * x[i] * s);
  }
}
""")

Norm = Callable[[jax.Array, jax.Array], jax.Array]


def plain_rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def forward(x: jax.Array, gain: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    rows, width = x.shape
    y, scale = cu.forward(rows, 32)(x, gain, jk.out(x), jk.out((rows,)), width)
    return y, (x, gain, scale)


def backward(saved: tuple[jax.Array, ...], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, gain, scale = saved
    rows, width = x.shape
    return cu.backward(rows, 32)(x, gain, scale, dy, jk.out(x), jk.out(gain, fill=0), width)


# Each device normalises its own rows, and the gradients of `gain` are summed over devices.
@jk.op(batch_argnames="x", reference=plain_rms_norm)
def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    return forward(x, gain)[0]


rms_norm.defvjp(forward, backward)


class Model(eqx.Module):
    first: eqx.nn.Linear
    gain: jax.Array
    last: eqx.nn.Linear
    norm: Norm = eqx.field(static=True)

    def __init__(self, norm: Norm, key: jax.Array, width: int = 48) -> None:
        first, last = jax.random.split(key)
        self.first = eqx.nn.Linear(4, width, key=first)
        self.gain = jnp.ones(width)
        self.last = eqx.nn.Linear(width, "scalar", key=last)
        self.norm = norm

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.norm(jax.vmap(self.first)(x), self.gain)
        return jax.vmap(self.last)(jax.nn.gelu(hidden))


def train(norm: Norm, steps: int = 60) -> np.ndarray:
    """The loss at each step."""
    optimizer = optax.adam(1e-2)
    random = np.random.default_rng(0)

    @jax.jit
    def step(model: Model, state: optax.OptState, x: jax.Array) -> tuple:
        target = jnp.sin(x[:, 0]) + x[:, 1] * x[:, 2]
        loss, gradients = jax.value_and_grad(lambda m: jnp.mean((m(x) - target) ** 2))(model)
        updates, state = optimizer.update(gradients, state)
        return eqx.apply_updates(model, updates), state, loss

    model, losses = Model(norm, jax.random.key(0)), []
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        model = jax.device_put(model, jax.P())
        state = optimizer.init(model)
        for _ in range(steps):
            x = random.standard_normal((64, 4), dtype=np.float32)
            model, state, loss = step(model, state, jax.device_put(x, jax.P("data")))
            losses.append(float(loss))
    return np.array(losses)


def main() -> None:
    ours, plain = train(rms_norm), train(plain_rms_norm)
    print(f"{jax.device_count()} x {jax.default_backend()}\nstep   kernel  plain JAX")
    for index in range(0, len(ours), 10):
        print(f"{index:4} {ours[index]:8.5f} {plain[index]:10.5f}")
    np.testing.assert_allclose(ours, plain, rtol=1e-3)


if __name__ == "__main__":
    main()
