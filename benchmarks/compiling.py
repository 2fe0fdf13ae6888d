"""Compiling. CPU time in fresh processes, for sm_90a. A cold start has an empty cache and NVRTC
loaded. Its rival is NVRTC alone on the same device code, read from the same headers. A typo is a
value of the wrong type, compiled for the CPU backend, which also asks whether a newer GPU would
take it. A warm start is a later process with a full cache, from after `import jax`. These are
medians of three samples. The library is 2 MB of templates in 100 headers, and its kernel takes
pointers to its vectors, in a file with host code. In another process, a kernel with CUB's
BlockReduce is followed by one with BlockScan. Text processing is all that happens to a source of
host and device functions before NVRTC gets it."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jaxkern
from benchmarks.harness import Row
from jaxkern._compile.unit import from_text
from jaxkern._source.prelude import Supplier

NEEDS = "cpu"

_SAMPLES = 3
_WARM_SECONDS = 0.3

# A typo makes VALUE the pointer `x`.
_KERNELS = {
    "CUB": """#include <cub/block/block_reduce.cuh>
__global__ void k(float* x) {
  __shared__ cub::BlockReduce<float, 128>::TempStorage storage;
  float sum = cub::BlockReduce<float, 128>(storage).Sum(x[threadIdx.x]);
  x[threadIdx.x] = VALUE(sum);
}""",
    "cuda/std": """#include <cuda/std/array>
#include <cuda/std/complex>
__global__ void k(float* x) {
  cuda::std::array<cuda::std::complex<float>, 2> z{{{x[0], x[1]}, {x[2], x[3]}}};
  *x = VALUE(abs(z[0] * z[1]));
}""",
    "a large library": """#include <cooperative_groups.h>
#include <lib/all.h>
__global__ void k(const lib::vec<float>* v, float* x) {
  auto i = cooperative_groups::this_grid().thread_rank();
  x[i] = VALUE(lib::dot_99_0(v[i], v[0]));
}""",
}
_HOST_CODE = """
#include <iostream>
#include <vector>
void launch(std::vector<float>& x) { k<<<1, 32>>>(nullptr, x.data()); std::cout << "done"; }
"""
_FUNCTION = """
// The product of two vectors, in its form {name}.
template <class T> __host__ __device__ inline T dot_{name}(const vec<T>& a, const vec<T>& b) {{
#if __CUDA_ARCH__ >= 900
  return fma(a.x, b.x, fma(a.y, b.y, a.z * b.z));
#else
  return a.x * b.x + a.y * b.y + a.z * b.z;
#endif
}}
"""

_OURS = """
import sys, time, jax
path, arch, is_cold = sys.argv[1:]
jax.devices()
start = time.process_time()
import jaxkern as jk
with jk.options(arch=arch):
    if is_cold:
        jk.Module("__global__ void k() {}").k.ptx
        start = time.process_time()
    try:
        is_compiled = bool(jk.Module.from_file(path, include_dirs=path.rpartition("/")[0]).k.ptx)
    except jk.CompileError:
        is_compiled = False
print(time.process_time() - start)
assert is_compiled == arch.startswith("sm")
"""

_BARE = """
import sys, time
from jaxkern._toolchain import nvrtc, toolkit
path, arch = sys.argv[1:]
folders = [path.rpartition("/")[0], *toolkit.headers().folders]
options = [f"-arch={arch}", "-std=c++17", *(f"-I{folder}" for folder in folders)]
options += ["--no-cache"] * (toolkit.nvrtc().version >= (12, 9))
nvrtc.run("__global__ void k() {}", {}, options, [], [])
start = time.process_time()
result = nvrtc.run(open(path).read(), {}, options, [], ["PTX"])
print(time.process_time() - start)
assert result.ok == arch.startswith("sm"), result.log
"""

_CUB = """
import time, jaxkern as jk
SOURCE = '''
#include <cub/cub.cuh>
__global__ void k(float* x) {
  __shared__ cub::BLOCK<float, 128>::TempStorage storage;
  cub::BLOCK<float, 128> block(storage);
  float& own = x[threadIdx.x];
  CALL;
}'''
KERNELS = {"BlockReduce": "own = block.Sum(own)", "BlockScan": "block.InclusiveSum(own, own)"}
with jk.options(arch="sm_90a"):
    jk.Module("__global__ void k() {}").k.cubin
    for block, call in KERNELS.items():
        start = time.process_time()
        assert "shfl" in jk.Module(SOURCE).define(BLOCK=block, CALL=call).k.ptx
        print(time.process_time() - start)
"""

_STEP = """
// Scales by {i}, on the device and from the host.
#define SCALE_{i}(x) ((x) * {i}.f)
template <class T> __device__ T scale_{i}(const T* x, int n) {{ return SCALE_{i}(x[n]); }}
void launch_{i}(float* x) {{ k<<<1, 32>>>(x); printf("%d: done\\n", {i}); }}
"""


def _text_seconds(size: int) -> float:
    count = size // len(_STEP.format(i=10000))
    text = "__global__ void k(float* x) {}" + "".join(_STEP.format(i=i) for i in range(count))
    start = time.process_time()
    scan = from_text(text).source.scan("sm_90a")
    pruner = scan.pruner("k")
    edits = pruner.edits()
    Supplier(scan, "k").prelude(pruner, edits, True)
    result = scan.includes.texts(edits)[scan.tree.main.alias]
    seconds = time.process_time() - start
    assert result.count("__device__") == count and "launch" not in result
    return seconds


def _seconds(cache: Path, code: str, *args: str | Path) -> list[float]:
    environment = os.environ | {"JAXKERN_CACHE_DIR": str(cache)}
    output = subprocess.check_output([sys.executable, "-c", code, *args], env=environment)
    return [float(word) for word in output.split()]


def _write_library(folder: Path) -> None:
    folder.mkdir()
    top = "namespace lib { template <class T> struct vec { T x, y, z; }; }\n"
    for header in range(100):
        functions = "".join(_FUNCTION.format(name=f"{header}_{i}") for i in range(70))
        (folder / f"part_{header}.h").write_text(f"#pragma once\nnamespace lib {{{functions}}}\n")
        top += f'#include "part_{header}.h"\n'
    (folder / "all.h").write_text(top)


def _sample(folder: Path, kernel: str) -> list[float]:
    """The seconds of NVRTC alone, cold and warm, and then of the first two with a typo."""
    cache, bare, ours = Path(tempfile.mkdtemp(dir=folder)), folder / "bare.cu", folder / "ours.cu"
    seconds = []
    for arch, value in (("sm_90a", "value"), ("compute_80", "x")):
        text = f"#define VALUE(value) {value}\n{kernel}\n"
        bare.write_text(text)
        ours.write_text(text + _HOST_CODE * ("lib::" in kernel))
        seconds += _seconds(cache, _BARE, bare, arch) + _seconds(cache, _OURS, ours, arch, "cold")
        if value == "value":
            seconds += _seconds(cache, _OURS, ours, arch, "")
    return seconds


def run() -> Iterator[Row]:
    compileall.compile_dir(os.path.dirname(jaxkern.__file__), quiet=1)  # A checkout may have none.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_library(folder / "lib")
        for what, kernel in _KERNELS.items():
            samples = [_sample(folder, kernel) for _ in range(_SAMPLES)]
            bare, cold, warm, bare_typo, typo = map(statistics.median, zip(*samples, strict=True))
            yield Row(f"A kernel with {what}, cold", cold, "NVRTC alone", bare, 1 / 1.5)
            yield Row(f"A kernel with {what}, a typo", typo, "NVRTC alone", bare_typo, 1 / 1.5)
            yield Row(f"A kernel with {what}, warm", warm, "a fixed bound", _WARM_SECONDS, 1)
        first, second = _seconds(folder / "cache", _CUB)
    yield Row("Compile a second kernel that includes CUB", second, "the first", first, 3)
    small = _text_seconds(10**6)
    yield Row("Process 10 MB of C++ text", _text_seconds(10**7), "10 x 1 MB", 10 * small, 0.5)
