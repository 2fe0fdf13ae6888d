"""Compiling. CPU time, for sm_90a with an empty cache. In a fresh process whose NVRTC is loaded, a
kernel with CUB's BlockReduce is followed by one with BlockScan. Text processing is all that happens
to a source of host and device functions before NVRTC gets it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.harness import Row
from jaxkern._compile.unit import from_text
from jaxkern._source.prelude import Supplier

NEEDS = "cpu"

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


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAXKERN_CACHE_DIR": folder}
        output = subprocess.check_output([sys.executable, "-c", _CUB], env=environment)
    first, second = map(float, output.split())
    yield Row("Compile a second kernel that includes CUB", second, "the first", first, 3)
    small = _text_seconds(10**6)
    yield Row("Process 10 MB of C++ text", _text_seconds(10**7), "10 x 1 MB", 10 * small, 0.5)
