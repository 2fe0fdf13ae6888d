"""Tile kernels are compiled for real, checked, cached and exported, none of which needs a GPU."""

import os
import re
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cuda_hlo, normal

import jaxkern as jk
from examples import tile_matmul
from jaxkern._toolchain import tile, toolkit
from scripts import prebuild_tile
from scripts.prebuild_tile import add, cu, softmax

HAS_TOOLCHAIN = prebuild_tile.has_toolchain()
needs_toolchain = pytest.mark.skipif(not HAS_TOOLCHAIN, reason="needs the extra `tile`")
X = normal(1000)

mixed = jk.Module(r"""
#include "cuda_tile.h"
namespace ct = cuda::tiles;
using Row = ct::tile<float, ct::shape<8>>;

__host__ __device__ __tile__ inline int twice(int x) { return 2 * x; }
__tile__ Row ones() { return ct::full<Row>(1.f); }

namespace tiled {
template <class T, int N = 3> __tile_global__ void put(T* x) { *x = twice(N); }
}
__tile_global__ void faulty(float* x) { *x = threadIdx.x; }
__global__ void plain(int* x) { x[threadIdx.x] = twice(threadIdx.x); }

int main() { tiled::put<<<1, 1>>>((float*)nullptr); }
""")


@pytest.fixture
def h100():
    """Compiles for an H100."""
    if not HAS_TOOLCHAIN:
        pytest.skip("needs the extra `tile`")
    with jk.options(arch="sm_90a"):
        yield


def fresh():
    """A Tile kernel that no cache has seen."""
    name = f"put_{os.urandom(4).hex()}"
    return jk.Module(f"__tile_global__ void {name}(int* x) {{ *x = 1; }}")[name]


def test_an_ordinary_kernel_beside_tile_kernels_runs_with_or_without_their_toolchain():
    assert mixed.plain(1, 4)(jk.out(4)).tolist() == [0, 2, 4, 6]
    assert mixed.evaluate("sizeof(int)") == 4
    assert {"tiled::put", "faulty", "plain"} <= set(dir(mixed))


def test_a_tile_kernel_has_a_signature_and_machine_code_but_no_ptx(h100):
    assert [(p.type, p.name) for p in cu.add.signature] == [
        ("const float*", "a"),
        ("const float*", "b"),
        ("float*", "c"),
        ("int", "n"),
    ]
    assert cu.add.symbol == "add" and cu.add.cubin.startswith(b"\x7fELF")
    with pytest.raises(jk.CompileError, match="only machine code"):
        _ = cu.add.ptx


def test_a_template_is_deduced_and_compiled_apart_from_its_faulty_neighbour(h100):
    hlo = cuda_hlo(lambda: mixed.put(1)(jk.out((), jnp.int16)))
    assert "tiled::put<short>" in hlo and "_ZN5tiled3putIsLi3EEEvPT_" in hlo


def test_a_fault_in_tile_code_is_reported_at_its_line(h100):
    with pytest.raises(jk.CompileError, match=r"test_tile.py:\d+ .*error.*\n.*threadIdx.x"):
        _ = mixed.faulty.cubin


def test_nvcc_flags_and_macros_reach_a_tile_kernel(h100):
    source = "__tile_global__ void put(T* x) { *x = 1; }"
    module = jk.Module(source, options=["-enable-tile", "-std=c++20", "-O3", "-DT=double"])
    assert module.put.signature[0].type == "double*"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: add(X.astype(jnp.float16), X), jk.ArgumentError, "`a`, points to float, but"),
        (lambda: cu.add(4)(X, X, X, 1000), jk.ArgumentError, "`c`, is not const"),
        (lambda: cu.add(4)(X, X, jk.out(X), 2**31), jk.ArgumentError, "does not fit"),
        (lambda: cu.add(4, 128)(X, X, jk.out(X), 9), jk.LaunchError, "takes a grid alone"),
        (lambda: cu.add(threads=9)(X, X, jk.out(X), 9), jk.LaunchError, "takes a grid alone"),
        (lambda: cu.add(4, shared=2**20)(X, X, jk.out(X), 9), jk.LaunchError, "shared memory"),
        (lambda: cu.add((1, 2**16))(X, X, jk.out(X), 9), jk.LaunchError, "at most 65535"),
        (lambda: cu.add(4, symbols={"w": X})(), jk.ArgumentError, "takes no `symbols`"),
        (
            lambda: jax.jit(lambda n: cu.add(4)(X, X, jk.out(X), n))(1000),
            jk.ArgumentError,
            r"(?s)`n`, got .*static_argnames",
        ),
    ],
)
def test_a_wrong_launch_is_refused_when_tracing(h100, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_vmap_is_one_custom_call(h100):
    assert cuda_hlo(jax.vmap(add), *normal(2, 3, 1000)).count("custom_call") == 1


def test_the_gradient_of_a_matmul_is_two_more_launches(h100):
    a = normal(128, 128, dtype=jnp.bfloat16)
    hlo = cuda_hlo(prebuild_tile.matmul_and_gradients, a, a[:, :64], a[:, :64])
    assert hlo.count("custom_call @jaxkern") == 3 and "dot_general" not in hlo


def test_an_export_holds_the_cubin(h100):
    export = jax.export.export(
        jax.jit(softmax), platforms=["cuda"], disabled_checks=jk.export_checks()
    )
    cubin = cu.softmax[jnp.float32, 1024].cubin
    stored = re.sub(rb"\0{1,255}", lambda zeros: bytes((0, len(zeros[0]))), cubin)
    assert stored in export(normal(3, 5)).serialize()


def test_a_cubin_loads_as_a_tile_kernel_with_its_source_as_declarations(h100):
    loaded = jk.load(cu.add.cubin, declarations=prebuild_tile.SOURCE)
    assert loaded.add.signature == cu.add.signature
    assert cuda_hlo(lambda: add(X, X, loaded)) == cuda_hlo(lambda: add(X, X))
    with pytest.raises(jk.LaunchError, match="takes a grid alone"):
        jk.load(cu.add.cubin).add(4, 128)(X, X, jk.out(X), np.int32(1000))


def test_tiles_that_need_more_shared_memory_than_the_target_has_are_refused(h100):
    with jk.options(arch="sm_80"):
        cubin = tile_matmul.cu.matmul[jnp.bfloat16, 128, 128, 128, 1, 1].cubin
    a, loaded = normal(64, 64, dtype=jnp.bfloat16), jk.load(cubin, declarations=tile_matmul.SOURCE)
    message = r"its tiles need \d+ bytes of shared memory, but sm_86 allows 101376"
    with jk.options(arch="sm_86"), pytest.raises(jk.LaunchError, match=message):
        tile_matmul.matmul(a, a, tile=(128, 128, 128), module=loaded)


def test_a_second_module_takes_the_cubin_from_the_disk(h100, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path))
    source = "__tile_global__ void put(int* x) { *x = N; }"
    first = jk.Module(source).define(N=1).put.cubin
    (entry,) = tmp_path.iterdir()
    written = entry.stat().st_ino
    assert jk.Module(source).define(N=1).put.cubin == first
    assert entry.stat().st_ino == written
    assert jk.Module(source).define(N=2).put.cubin != first


def test_another_toolkit_in_the_environment_does_not_mislead_tileiras(h100, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"):
        monkeypatch.setenv(name, sys.prefix)
    assert fresh().cubin.startswith(b"\x7fELF")


def test_an_old_gpu_is_refused(h100):
    with jk.options(arch="sm_75"), pytest.raises(jk.CompileError, match="sm_80 or later"):
        _ = fresh().cubin


def test_a_missing_tileiras_says_what_to_install(h100, monkeypatch):
    monkeypatch.setattr(toolkit, "_programs", lambda name: [])
    monkeypatch.setattr(toolkit, "program", toolkit.program.__wrapped__)
    with pytest.raises(jk.ToolchainError, match=r"(?s)tileiras is not in.*extra `tile`.*pip"):
        _ = fresh().cubin


def test_a_tileiras_without_its_own_ptxas_and_nvvm_says_what_to_install(
    h100, tmp_path, monkeypatch
):
    lonely = tmp_path / "tileiras"
    shutil.copy(tile.assembler(), lonely)
    monkeypatch.setattr(toolkit, "program", lambda name: str(lonely))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(jk.ToolchainError, match=r"(?s)do not work together.*13\.\d.*pip"):
        _ = fresh().cubin


@needs_toolchain
def test_on_the_cpu_a_tile_kernel_points_to_a_reference():
    on_cpu = jax.device_put(X, jax.devices("cpu")[0])
    with pytest.raises(jk.LaunchError, match=r"(?s)a Tile kernel needs a GPU.*use_reference"):
        add(on_cpu, on_cpu)


@pytest.mark.skipif(not tile.too_old(), reason="needs a toolkit older than CUDA 13.3")
def test_an_old_toolkit_says_what_to_install():
    with pytest.raises(jk.ToolchainError, match=r"(?s)13\.3 or later, but found .*extra `tile`"):
        add(X, X)


def test_an_op_of_tile_kernels_runs_its_reference_anywhere():
    a = normal(3, 5, dtype=jnp.bfloat16)
    with jk.options(use_reference=True):
        found = tile_matmul.matmul(a, a.T)
    np.testing.assert_allclose(np.asarray(found, float), a.astype(float) @ a.T.astype(float), 2**-7)


@needs_toolchain
def test_the_example_runs(capsys):
    tile_matmul.main()
    assert ("best" if jax.default_backend() == "gpu" else "bytes") in capsys.readouterr().out
