"""An event-driven sparse matrix-vector product, in a spiking network that can be trained.

Few neurons spike in a step. The kernel reads their rows of the matrix alone, where a sparse
library reads every row. The product is linear in the spikes and in the weights, so two transpose
rules give its derivatives. Currents are added atomically, so their last bits vary between runs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
// Row r has the synapses from starts[r] up to starts[r + 1].
struct Wiring { const int *starts, *targets; int neurons, synapses; };

// Shares out the synapses of a row among `threads` threads, and calls f(synapse, target).
// What is read once goes past the first-level cache, by __ldcg.
template <class F>
__device__ void for_row(Wiring w, int row, unsigned thread, unsigned threads, F f) {
  unsigned end = max(min(w.starts[row + 1], w.synapses), 0);
#pragma unroll 1
  for (unsigned k = max(w.starts[row], 0) + thread; k < end; k += threads)
    if (unsigned target = __ldcg(&w.targets[k]); target < w.neurons) f(k, target);
}

// A block looks at 32 neurons, and calls f(spike, synapse, target) for those that spiked.
template <class F>
__device__ void for_events(Wiring w, const float* spikes, F f) {
  int first = blockIdx.x * 32, mine = first + threadIdx.x % 32;
  unsigned active = __ballot_sync(~0u, mine < w.neurons && spikes[mine] != 0);
  for (; active; active &= active - 1) {
    int row = first + __ffs(active) - 1;
    float spike = spikes[row];
    for_row(w, row, threadIdx.x, blockDim.x, [&](int k, int target) { f(spike, k, target); });
  }
}

__global__ void deliver(Wiring w, const float* spikes, const float* weights, float* currents) {
  for_events(w, spikes, [&](float s, int k, int to) { atomicAdd(&currents[to], s * weights[k]); });
}

__global__ void to_weights(Wiring w, const float* spikes, const float* g, float* dweights) {
  for_events(w, spikes, [&](float s, int k, int to) { dweights[k] += s * g[to]; });
}

// A silent neuron has a gradient too, so here a warp sums each row.
__global__ void to_spikes(Wiring w, const float* weights, const float* g, float* dspikes) {
  int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (row >= w.neurons) return;
  float sum = 0;
  for_row(w, row, threadIdx.x % 32, 32, [&](int k, int to) { sum += __ldcg(&weights[k]) * g[to]; });
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) dspikes[row] = sum;
}
""")

Wiring = tuple[jax.Array, jax.Array]  # CSR's row starts and column indices, both int32.


def reference(spikes: jax.Array, weights: jax.Array, wiring: Wiring) -> jax.Array:
    starts, targets = wiring
    rows = jnp.searchsorted(starts, jnp.arange(len(targets)), side="right")
    return jax.ops.segment_sum(jnp.pad(spikes, 1)[rows] * weights, targets, len(spikes))


@jk.op(reference=reference)
def deliver(spikes: jax.Array, weights: jax.Array, wiring: Wiring) -> jax.Array:
    """`spikes @ W` for a square CSR matrix of finite weights. Targets outside it are dropped."""
    (n,), (starts, targets) = spikes.shape, wiring
    if starts.shape != (n + 1,) or weights.shape != targets.shape:
        raise ValueError(f"{n} neurons need {n + 1} row starts, and each target needs a weight.")
    return cu.deliver(-(-n // 32), 256)(struct(wiring), spikes, weights, jk.out(spikes, fill=0))


def struct(wiring: Wiring) -> dict[str, jax.Array | int]:
    starts, targets = wiring
    return dict(starts=starts, targets=targets, neurons=len(starts) - 1, synapses=targets.size)


def to_spikes(g: jax.Array, weights: jax.Array, wiring: Wiring) -> jax.Array:
    return cu.to_spikes(threads=32 * g.size, block=1024)(struct(wiring), weights, g, jk.out(g))


@jk.op
def to_weights(g: jax.Array, spikes: jax.Array, wiring: Wiring, total: jax.Array) -> jax.Array:
    return cu.to_weights(-(-g.size // 32), 256)(struct(wiring), spikes, g, jk.inout(total))


# The kernel skips silent neurons, so a derivative derived from it would lack their part.
to_weights.defvjp(
    lambda *args: (to_weights(*args), args[:3]),
    lambda saved, ct: (
        deliver(saved[1], ct, saved[2]),
        to_spikes(saved[0], ct, saved[2]),
        None,
        ct,
    ),
)
deliver.deftranspose(lambda g, _, weights, wiring: to_spikes(g, weights, wiring), argnum=0)
deliver.deftranspose(lambda g, s, w, wiring: to_weights(g, s, wiring, jnp.zeros_like(w)), argnum=1)


def network(weights: jax.Array, wiring: Wiring, inputs: jax.Array) -> jax.Array:
    """`simulate` with `deliver`, arranged so that the weights' gradient is event-driven too.

    With `deliver` alone each step of the backward scan would fill a gradient for all weights and
    add it to a total. Here a `tally` of the weights rides through the scan, unread. Its cotangent
    is that total, to which each step adds in place.
    """
    return simulate(lambda s, tally: deliver_with_tally(s, weights, wiring, tally), inputs, weights)


@jk.op
def deliver_with_tally(spikes: jax.Array, weights: jax.Array, wiring: Wiring, tally: Any) -> Any:
    return deliver(spikes, weights, wiring), tally


def backward(saved: Any, cotangents: Any) -> tuple[jax.Array | None, ...]:
    (spikes, weights, wiring), (g, total) = saved, cotangents
    return to_spikes(g, weights, wiring), None, None, to_weights(g, spikes, wiring, total)


deliver_with_tally.defvjp(lambda *args: (deliver_with_tally(*args), args[:3]), backward)


def simulate(synapses: Callable[..., Any], inputs: jax.Array, state: Any = None) -> jax.Array:
    """The spikes of leaky integrate-and-fire neurons, for inputs of shape [steps, neurons]."""

    def step(carry: Any, drive: jax.Array) -> tuple[Any, jax.Array]:
        voltage, state = carry
        smooth = jax.nn.sigmoid(4 * (voltage - 1))  # Lends its gradient to the threshold.
        spikes = (voltage > 1).astype(smooth.dtype) + (smooth - jax.lax.stop_gradient(smooth))
        currents, state = synapses(spikes, state)
        return (0.9 * voltage * (1 - spikes) + currents + drive, state), spikes

    return jax.lax.scan(step, (jnp.zeros(inputs.shape[1], inputs.dtype), state), inputs)[1]


def main() -> None:
    neurons, fan_out = 300, 20
    random = np.random.default_rng(0)
    targets = jnp.array(random.integers(neurons, size=neurons * fan_out, dtype=np.int32))
    wiring = jnp.arange(0, targets.size + 1, fan_out, jnp.int32), targets
    weights = 0.1 * random.standard_normal(targets.size, np.float32)
    inputs = jnp.array(2 * (random.random((30, neurons)) < 0.01), jnp.float32)
    deliver.check(inputs[0], weights, wiring)
    rate, gradient = jax.value_and_grad(lambda w: network(w, wiring, inputs).mean())(weights)
    print(f"{rate:.2%} of neurons spike in a step; {jnp.mean(gradient != 0):.0%} of weights learn")


if __name__ == "__main__":
    main()
