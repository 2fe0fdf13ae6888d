"""The stress trials that are too long for the test suite, on the default backend.

python scripts/stress.py [launches] [kernels] [plateau] [large] [killed]
"""

from __future__ import annotations

import concurrent.futures
import gc
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern._target import driver

MIB = 2**20
ADD = "__global__ void add(int* x) { x[threadIdx.x] += STEP; }"


def memory() -> tuple[int, int]:
    """The resident bytes of this process, on the host and on the GPU."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return host, device_memory() if jax.default_backend() == "gpu" else 0


def device_memory() -> int:
    """In a container the driver may not know this process's id, and then all processes count."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    if own := re.findall(rf"^{os.getpid()}, (\d+)$", listed, re.MULTILINE):
        return sum(map(int, own)) * MIB
    with driver.default_context():
        free, total = driver.call("cuMemGetInfo")
    return total - free


def levels_off(quarter: Callable[[int], None], host: int = 4 * MIB) -> None:
    """Runs four quarters of a trial. The last may add `host` bytes, and 4 MiB on the device."""
    used = []
    for index in range(4):
        quarter(index)
        used.append(memory())
    print("  MiB after each quarter, host and device:", [(h // MIB, d // MIB) for h, d in used])
    assert used[3][0] - used[2][0] <= host and used[3][1] - used[2][1] <= 4 * MIB


def launches() -> None:
    """A million launches, in 20,000 calls whose buffers move."""
    add = jk.Module(ADD, defines={"STEP": 1}).add

    @jax.jit
    def fifty(x: jax.Array) -> jax.Array:
        for _ in range(50):
            x = add(1, 32)(jk.inout(x))
        return x

    def quarter(_: int) -> None:
        x = jnp.zeros(32, jnp.int32)
        for _ in range(5000):
            x = fifty(x)
        np.testing.assert_array_equal(x, 250_000)

    levels_off(quarter)


def make_and_drop(count: int, host: int) -> None:
    zeros, each = jnp.zeros(32, jnp.int32), count // 4

    def one(step: int) -> None:
        add = jk.Module(ADD, defines={"STEP": step}).add
        np.testing.assert_array_equal(add(1, 32)(jk.inout(zeros)), step)

    with concurrent.futures.ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        levels_off(lambda i: list(pool.map(one, range(each * i, each * (i + 1)))), host)


def kernels() -> None:
    """2,000 kernels, each made, launched and dropped. Only JAX's cache may keep anything."""
    make_and_drop(2000, host=500 * 64 * 1024)


def plateau() -> None:
    """8,000 such kernels. JAX's cache is full at 2,048, and then host memory is level too."""
    # Resident memory settles some 2,000 kernels later, and jaxkern's own cache by 6,000.
    make_and_drop(8000, host=4 * MIB)


def large() -> None:
    """Arrays past 2**31 elements and 4 GiB, whole and as a batch."""
    cu = jk.Module("""
        __global__ void mark(unsigned char* x, long long n, long long step, int value) {
          long long i = n - 1 - (blockIdx.x * (long long)blockDim.x + threadIdx.x) * step;
          if (i >= 0) x[i] += value;
        }
        __global__ void peek(const unsigned char* x, long long i, int* y) { *y = x[i]; }
    """)
    step = 1 if jax.default_backend() == "gpu" else 4099

    def marked(n: int, value: jax.Array) -> jax.Array:
        x = cu.mark(threads=-(-n // step))(jk.out(n, fill=1), n, step, value)
        places = (n - 1, n - 1 - n // 2 // step * step, (n - 1) % step)
        return jnp.stack([cu.peek(1, 1)(x, i, jk.out(())) for i in places])

    np.testing.assert_array_equal(jax.jit(lambda v: marked(2**32 + 5, v))(6), 7)
    for examples, n in [(2, 2**31 + 16), (70_000, 2**16)]:
        values = jnp.arange(examples) % 200
        seen = jax.jit(jax.vmap(lambda v, n=n: marked(n, v)))(values)
        np.testing.assert_array_equal(seen, np.repeat(values[:, None] + 1, 3, 1))


_WORKER = f"""
import itertools, sys, jax.numpy as jnp, jaxkern as jk
for step in itertools.count():
    add = jk.Module({ADD!r}, defines={{"STEP": step}}).add
    if add(1, 1)(jk.inout(jnp.zeros((), jnp.int32))) != step:
        sys.exit(f"kernel {{step}} gave a wrong result")
    print(flush=True)
    if step == int(sys.argv[1]):
        break
"""


def killed() -> None:
    """Eight processes fill one cache, and four are killed as they work. A ninth reads it all."""
    with tempfile.TemporaryDirectory() as cache:

        def start() -> subprocess.Popen[bytes]:
            command, env = [sys.executable, "-c", _WORKER, "60"], {"JAXKERN_CACHE_DIR": cache}
            return subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE)

        workers = [start() for _ in range(8)]
        for victim in workers[:4]:
            victim.stdout.readline()
            time.sleep(random.uniform(0, 0.3))
            victim.kill()
        codes = [worker.wait(timeout=300) for worker in workers]
        assert codes[4:] == [0] * 4 and set(codes[:4]) <= {0, -9}, codes
        assert start().wait(timeout=300) == 0


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (launches, kernels, plateau, large, killed)}
    if unknown := set(sys.argv[1:]) - set(trials):
        sys.exit(f"No such trial: {', '.join(unknown)}. There are: {', '.join(trials)}.")
    for name in sys.argv[1:] or trials:
        print(trials[name].__doc__, flush=True)
        begun = time.perf_counter()
        trials[name]()
        print(f"  passed on {jax.devices()[0].device_kind} in {time.perf_counter() - begun:.0f} s")
