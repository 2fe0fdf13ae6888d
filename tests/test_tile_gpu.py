"""Tile kernels on a GPU: through jk.load and jax.export, and from source where that compiles.

Without the toolchain, they come from the folder that scripts/prebuild_tile.py has built elsewhere.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import gpu_launches, normal

import jaxkern as jk
from examples import tile_matmul
from scripts import prebuild_tile
from scripts.prebuild_tile import TESTED, add, matmul_and_gradients, softmax

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    found = prebuild_tile.obtain(tmp_path_factory.mktemp("tile"), TESTED)
    return found or pytest.skip("needs the extra `tile`, or JAXKERN_TILE_FOLDER")


@pytest.fixture(params=["source", "jk.load"])
def module(request, folder):
    """Gives the module that has a kernel."""

    def find(name, **config):
        if request.param == "source":
            return tile_matmul.cu if config else prebuild_tile.cu
        if config:
            return prebuild_tile.load_matmul(folder, **config)
        return jk.load(folder / f"{name}.cubin", declarations=prebuild_tile.SOURCE)

    if request.param == "source" and not prebuild_tile.has_toolchain():
        pytest.skip("needs the extra `tile`")
    return find


@pytest.fixture(params=TESTED, ids=lambda config: f"{config['ctas']} CTAs")
def config(request, module):
    return request.param | {"module": module("matmul", **request.param)}


def check_softmax(function, x):
    powers = np.exp(x.astype(float) - x.max(axis=-1, keepdims=True))
    assert_allclose(function(x), powers / powers.sum(axis=-1, keepdims=True), rtol=2e-5)


def check_matmul(function, m, k, n):
    args = [normal(*shape, dtype=jnp.bfloat16) for shape in [(m, k), (k, n), (m, n)]]
    a, b, g = (x.astype(float) for x in args)
    for found, expected in zip(function(*args), [a @ b, g @ b.T, a.T @ g], strict=True):
        assert found.dtype == jnp.bfloat16
        assert_allclose(np.asarray(found, float), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("n", [1, 256, 1000, 100_003])
def test_a_vector_add_handles_a_ragged_tail(module, n):
    a, b = normal(n), normal(n, seed=1)
    assert_array_equal(add(a, b, module("add")), a + b)


def test_a_cubin_runs_without_declarations(folder):
    a, b = normal(1000), normal(1000, seed=1)
    assert_array_equal(jk.load(folder / "add.cubin").add(4)(a, b, jk.out(a), np.int32(1000)), a + b)


def test_vmap_loops_over_examples_and_shares_what_is_not_batched(module):
    a, b = normal(3, 2, 1001), normal(1001)
    batched = jax.vmap(jax.vmap(functools.partial(add, b=b, module=module("add"))))
    assert_array_equal(jax.jit(batched)(a), a + b)


@pytest.mark.parametrize("shape", [(1, 1), (37, 781), (5, 1024)])
def test_a_row_softmax_ignores_its_padding(module, shape):
    check_softmax(jax.jit(lambda x: softmax(x, module("softmax"))), 3 * normal(*shape) - 200)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (300, 203, 139), (1160, 512, 264)])
def test_a_bfloat16_matmul_has_the_right_value_and_gradients(config, sizes):
    check_matmul(jax.jit(functools.partial(matmul_and_gradients, **config)), *sizes)


def test_exports_run_without_source_or_compiler(folder):
    def exported(name):
        return jax.export.deserialize(bytearray((folder / f"{name}.export").read_bytes())).call

    jk.register()
    a, b = normal(1000), normal(1000, seed=1)
    assert_array_equal(exported("add")(a, b), a + b)
    check_softmax(exported("softmax"), normal(37, 781))
    check_matmul(exported("matmul_and_gradients"), 300, 203, 139)


@pytest.mark.parametrize("batched", [False, True])
def test_hidden_tma_descriptors_follow_buffers_that_move_under_a_cuda_graph(config, batched):
    def permute_often(x, permutation):
        for _ in range(8):
            x = tile_matmul.matmul(x, permutation, **config)
        return x

    function = jax.jit(jax.vmap(permute_often, (0, None)) if batched else permute_often)
    random, alive = np.random.default_rng(0), []
    for _ in range(20):  # More than XLA keeps recordings of. What stays alive, moves the rest.
        x = random.integers(-99, 99, (2, 256, 256)[1 - batched :]).astype(np.float32)
        permutation = np.eye(256, dtype=np.float32)[random.permutation(256)]
        args = [jnp.asarray(array.astype(jnp.bfloat16)) for array in (x, permutation)]
        alive.append((args, function(*args), x @ np.linalg.matrix_power(permutation, 8)))
    for args, result, expected in alive:
        assert_array_equal(np.asarray(result, np.float32), expected)
        assert_array_equal(np.asarray(function(*args), np.float32), expected)
    launches = [gpu_launches(function, *args)[0] for _ in range(8)]
    assert min(launches) == 0, "a graph replays without the handler"


def test_tuning_chooses_among_tile_and_ordinary_kernels(module):
    ordinary = jk.Module("""__global__ void add(const float* a, const float* b, float* c, int n) {
      for (int i = 0; i < n; ++i) c[i] = a[i] + b[i];
    }""")
    kinds = {
        "tile": functools.partial(add, module=module("add")),
        "one thread": lambda a, b: ordinary.add(1, 1)(a, b, jk.out(a), a.size),
    }
    a = normal(10_000)
    tuning = jk.tune(lambda a, kind: kinds[kind](a, a), a, expected=a + a, kind=kinds.keys())
    assert tuning.best == {"kind": "tile"}
    assert [result.error for result in tuning.results] == [None, None]
