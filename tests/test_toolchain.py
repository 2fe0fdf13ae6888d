"""The parts of the toolchain are of one CUDA version, and a missing one says what to install."""

import os
import sys

import jax
import pytest
from source_support import compute, write
from support import run_python

import jaxkern as jk
from jaxkern._toolchain import ptxas, toolkit

CACHED = [toolkit.nvrtc, toolkit.headers, toolkit.program, toolkit._matching_roots]


@pytest.fixture
def search(monkeypatch):
    """Makes the given folders the only ones that are searched, with NVRTC alone in another."""

    def restrict(*folders):
        found = toolkit.nvrtc()
        library = folders[0].parent / "nvrtc/lib"
        library.mkdir(parents=True)
        for path in (found.path, *found.builtins):
            (library / os.path.basename(path)).symlink_to(path)
        monkeypatch.setattr(toolkit, "roots", lambda: (*map(str, folders), str(library.parent)))
        monkeypatch.setenv("PATH", "")
        for function in CACHED:
            function.cache_clear()

    yield restrict
    for function in CACHED:
        function.cache_clear()


def fake_toolkit(folder, major, minor, *parts):
    stamp = {"include/cuda_runtime_api.h": f"#define CUDART_VERSION {major * 1000 + minor * 10}"}
    write(folder, stamp | dict.fromkeys(parts, ""))
    if "bin/ptxas" in parts:
        (folder / "bin/ptxas").chmod(0o755)
    return folder


def test_headers_and_ptxas_are_those_of_nvrtcs_version(search, tmp_path):
    major, minor = toolkit.nvrtc().version
    parts = ["include/cuda_fp16.h", "include/crt/mma.h", "bin/ptxas"]
    cccl = "include/cccl/cuda/std/__cccl/version.h"
    search(
        fake_toolkit(tmp_path / "older", major - 1, minor, *parts, cccl),
        fake_toolkit(tmp_path / "near", major, minor + 1, *parts),
        fake_toolkit(tmp_path / "same", major, minor, *parts),
    )
    assert toolkit.headers().folders == (f"{tmp_path}/same/include",)
    assert toolkit.program("ptxas") == f"{tmp_path}/same/bin/ptxas"
    assert "nvidia-cuda-cccl" in str(toolkit.missing_header("cub/cub.cuh"))


def test_curands_wheel_may_lie_in_another_site_folder(tmp_path):
    folders, names = toolkit.headers().folders, ("cuda_fp16.h", "curand_kernel.h")
    if any(all(os.path.isfile(f"{f}/{h}") for h in names) for f in folders):
        pytest.skip("the cuRAND that lies beside the runtime's headers comes first")
    major = toolkit.major_version()
    folder = "curand" if major == 12 else f"cu{major}"
    write(tmp_path, {f"nvidia/{folder}/include/curand_kernel.h": "#define FROM_THE_WHEEL 7"})
    code = """
        import sys, jaxkern as jk
        sys.path.insert(0, sys.argv[1])
        assert jk.Module("#include <curand_kernel.h>").evaluate("FROM_THE_WHEEL") == 7
    """
    run_python(code, tmp_path)


def test_missing_headers_are_needed_only_by_sources_that_include_them(search, tmp_path):
    search(tmp_path / "empty")
    assert compute(["1"]) == [1]
    message = rf"cuda_fp16\.h was not found: looked in {tmp_path}/empty.*install.*cuda-runtime"
    with pytest.raises(jk.ToolchainError, match=message):
        compute(["sizeof(__half)"])


def test_a_missing_ptxas_says_what_to_install(search, tmp_path):
    search(tmp_path / "empty")
    with pytest.raises(
        jk.ToolchainError, match=r"ptxas .* not found: looked in .*nvidia-cuda-nvcc"
    ):
        ptxas.assemble("", "sm_90a")


def test_a_missing_nvrtc_says_what_to_install_and_spoils_nothing(search, tmp_path, monkeypatch):
    cu = jk.Module("__global__ void k() {}")
    search(tmp_path / "empty")
    with monkeypatch.context() as patch:
        patch.setattr(toolkit, "roots", tuple)
        patch.setattr(toolkit, "major_version", lambda: 99)
        message = r"looked for libnvrtc\.so\.99 in .*pip install 'nvidia-cuda-nvrtc==99"
        with pytest.raises(jk.ToolchainError, match=message):
            cu.k.ptx  # noqa: B018
    assert ".entry" in cu.k.ptx


@pytest.mark.parametrize(("major", "folder"), [(12, "cuda_nvrtc"), (13, "cu13")])
def test_the_bindings_choose_between_wheels_of_two_versions(major, folder, tmp_path, monkeypatch):
    write(tmp_path, {"nvidia/cuda_nvrtc/lib/x": "", "nvidia/cu13/lib/x": ""})
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(toolkit, "major_version", lambda: major)
    wheels = [root for root in toolkit.roots.__wrapped__() if str(tmp_path) in root]
    assert wheels == [f"{tmp_path}/nvidia/{folder}"]


def test_ptxas_reports_faulty_and_too_new_ptx():
    body = "\n.target sm_80\n.address_size 64\n.entry k() { %s; }"
    assert ptxas.assemble(".version 8.0" + body % "ret", "sm_80").startswith(b"\x7fELF")
    with pytest.raises(jk.CompileError, match=r"(?s)could not assemble.*nonsense"):
        ptxas.assemble(".version 8.0" + body % "nonsense", "sm_80")
    with pytest.raises(jk.ToolchainError, match=r"(?s)too old.*(pip install --upgrade|CUDA 13)"):
        ptxas.assemble(".version 99.0" + body % "ret", "sm_80")


@pytest.mark.skipif(toolkit.major_version() == 12, reason="CUDA 12 compiles for a V100")
def test_a_v100_is_sent_to_cuda_12():
    with jk.options(arch="sm_70"):
        with pytest.raises(jk.CompileError, match=r"V100.*`cuda12`"):
            _ = jk.Module("__global__ void k() {}").k.cubin
        with pytest.raises(jk.ToolchainError, match=r"V100.*`cuda12`"):
            _ = jk.load(".version 7.0\n.target sm_70\n.address_size 64\n.entry k() {}").k.cubin


def test_the_nvrtc_that_was_found_compiles_whichever_jax_has_loaded(tmp_path, monkeypatch):
    """With the extra cuda12, JAX's plugin loads NVRTC 13 as well."""
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path))
    jax.devices()
    ptx = jk.Module("__global__ void k() {}").k.ptx
    assert "release {}.{},".format(*toolkit.nvrtc().version) in ptx
