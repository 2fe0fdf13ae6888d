"""Random nestings of vmap over random automatic meshes and shardings, against plain JAX.

Run `PYTHONPATH=tests python -m random_meshes FIRST LAST`. It uses twelve CPU devices.
"""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern._launch.launch import rehearsing

MESHES = [(8,), (6,), (2, 3), (2, 4), (4, 3), (2, 2, 2)]
SIZES = [1, 1, 2, 3, 4, 5, 8, 12, 13, 24]
EXAMPLES = [(4,), (1,), (4,), (), (4,)]

# Padding holds zeros, so a kernel that runs on it faults.
cu = jk.Module(r"""
__global__ void add(const float* x, const int* at, const float* w, float a, float* y) {
  y[threadIdx.x] += a * x[threadIdx.x] * w[*at - 1];
}
__device__ float pick(float x, int at) { assert(at); return sinf(x) * at; }
""")
pick = jk.elementwise(cu.pick)


def ours(x, at, w, a, y):
    return jk.fft.irfft(pick(cu.add(1, 4)(x, at, w, a, jk.inout(y)), at), 4)


def plain(x, at, w, a, y):
    return jnp.fft.irfft(jnp.sin(y + a * x * w[at[0] - 1]) * at, 4)


def check(seed):
    rng = np.random.default_rng(seed)
    shape = MESHES[rng.integers(len(MESHES))]
    devices = np.array(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    mesh = jax.sharding.Mesh(devices, tuple("abc"[: len(shape)]))
    sizes = rng.choice(SIZES, rng.integers(1, 4))
    is_mapped = rng.random((len(EXAMPLES), len(sizes))) < 0.6
    is_mapped[rng.integers(len(EXAMPLES))] = True

    def draw_axes():
        """The mesh's axes on each level, and on the first axis of an example."""
        places = dict(zip(mesh.axis_names, rng.integers(-1, len(sizes) + 1, 3), strict=False))
        levels = range(len(sizes) + 1)
        return [tuple(name for name in places if places[name] == i) or None for i in levels]

    def sharding(mapped, example):
        axes = usual if rng.random() < 0.8 else draw_axes()
        kept = [names for names, keep in zip(axes, [*mapped, example], strict=True) if keep]
        return jax.NamedSharding(mesh, jax.P(*kept))

    usual, pairs = draw_axes(), list(zip(is_mapped, EXAMPLES, strict=True))
    args = [rng.random((*sizes[mapped], *example), np.float32) for mapped, example in pairs]
    args[1] = np.int32(1 + 4 * args[1])
    shardings = [sharding(*pair) for pair in pairs], sharding(sizes > 0, (4,))

    def gradients(function, constrain):
        for mapped in is_mapped.T[::-1]:
            function = jax.vmap(function, tuple(0 if each else None for each in mapped))

        def loss(*args):
            y = constrain(function(*constrain(list(args), shardings[0])), shardings[1])
            return jnp.sin(y).sum(), y

        return jax.jit(jax.grad(loss, (0, 2, 3, 4), has_aux=True))

    with rehearsing(seed % 2 == 1):
        placed = jax.device_put(args, jax.NamedSharding(mesh, jax.P()))
        found = gradients(ours, jax.lax.with_sharding_constraint)(*placed)
    wanted = gradients(plain, lambda x, _: x)(*args)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * max(1, abs(b).max()), err_msg=f"seed {seed}")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 12)
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print(seed, flush=True)
        check(seed)
