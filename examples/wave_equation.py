"""Finds how fast waves run along a string from what a few sensors hear, and plots the fit.

A block holds the whole string in registers and shared memory for all its steps, where `lax.scan`
goes through device memory for each. There is no backward kernel: the gradient is derived, through
the loop and its barriers. `vmap` runs a block for each pluck, and it takes a few hundred to fill a
GPU. The plot is saved as wave.png or to the path given. Needs `pip install matplotlib optax`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk

SPACING = 16  # the cells from one sensor to the next
MOST_CELLS = 1024

cu = jk.Module(
    r"""
// Leapfrog steps of u'' = speed^2 d2u/dx2, with a thread for each cell. Both ends are held at zero.
__global__ void __launch_bounds__(MOST_CELLS)
ring(const float* speed, const float* pluck, float* heard, int steps, int sensors) {
  // Steps take the two rows in turn, so one barrier a step keeps a write from a neighbour's read.
  __shared__ float rows[2][MOST_CELLS];
  int i = threadIdx.x, n = blockDim.x;
  float stiffness = speed[i] * speed[i], u = pluck[i], velocity = 0;
  for (int t = 0; t < steps; ++t) {
    rows[t % 2][i] = u;
    __syncthreads();
    float left = i > 0 ? rows[t % 2][i - 1] : 0, right = i + 1 < n ? rows[t % 2][i + 1] : 0;
    velocity += stiffness * (left + right - 2 * u);
    u += velocity;
    if (i % SPACING == 0) heard[size_t(t) * sensors + i / SPACING] = u;
  }
}
""",
    defines={"SPACING": SPACING, "MOST_CELLS": MOST_CELLS},
)


def reference(speed: jax.Array, pluck: jax.Array, steps: int, unroll: int = 1) -> jax.Array:
    def step(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple, jax.Array]:
        u, velocity = state
        held = jnp.pad(u, 1)
        velocity += speed * speed * (held[:-2] + held[2:] - 2 * u)
        u += velocity
        return (u, velocity), u[::SPACING]

    return jax.lax.scan(step, (pluck, jnp.zeros_like(pluck)), length=steps, unroll=unroll)[1]


def ring(speed: jax.Array, pluck: jax.Array, steps: int) -> jax.Array:
    """What the sensors hear, as [steps, sensors], of a string that is let go in the shape `pluck`.

    Both arrays are float32[cells]. A speed is in cells a step, and is stable below 1.
    """
    if speed.ndim != 1 or speed.shape != pluck.shape or not 0 < speed.size <= MOST_CELLS:
        raise ValueError(
            f"speed and pluck must have the same 1 to {MOST_CELLS} cells, "
            f"got {speed.shape}, {pluck.shape}."
        )
    shape = steps, -(-speed.size // SPACING)
    return cu.ring(1, speed.size)(speed, pluck, jk.out(shape), *shape)


def bump(cells: int, centre: float, width: float) -> np.ndarray:
    return np.exp(-(((np.arange(cells) - centre) / width) ** 2), dtype=np.float32)


def fit(plucks: jax.Array, heard: jax.Array, rounds: int = 100) -> tuple[jax.Array, jax.Array]:
    """The speeds at which these plucks sound as `heard`, and the loss at each round."""
    optimizer = optax.adam(0.02)

    def loss(speed: jax.Array) -> jax.Array:
        simulated = jax.vmap(lambda pluck: ring(speed, pluck, heard.shape[1]))(plucks)
        return jnp.mean((simulated - heard) ** 2)

    def improve(carry: tuple, _: None) -> tuple[tuple, jax.Array]:
        speed, state = carry
        value, gradient = jax.value_and_grad(loss)(speed)
        change, state = optimizer.update(gradient, state)
        return (speed + change, state), value

    guess = jnp.full(plucks.shape[1], 0.7, jnp.float32)
    (speed, _), losses = jax.lax.scan(improve, (guess, optimizer.init(guess)), length=rounds)
    return speed, losses


def plot(path: str, truth: jax.Array, found: jax.Array, losses: jax.Array) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    speeds, progress = figure.subplots(1, 2)
    speeds.plot(truth, label="true")
    speeds.plot(found, ".", label="fitted")
    speeds.set(xlabel="cell", ylabel="speed")
    speeds.legend()
    progress.plot(losses)
    progress.set(xlabel="round", ylabel="loss", yscale="log")
    figure.savefig(path)


def main(path: str = "wave.png") -> None:
    cells, steps = 64, 80
    truth = jnp.asarray(0.7 - 0.15 * bump(cells, 22, 6) + 0.1 * bump(cells, 44, 5))
    plucks = jnp.array([bump(cells, centre, 2) for centre in (10, 32, 54)])
    heard = jax.jit(jax.vmap(lambda pluck: reference(truth, pluck, steps)))(plucks)
    found, losses = jax.jit(fit)(plucks, heard)
    plot(path, truth, found, losses)
    error = np.abs(np.subtract(found, truth)).max()
    print(f"Found the speed of each cell to within {error:.3f}, and saved a plot to {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
