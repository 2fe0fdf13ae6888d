"""Which headers are left out, and what stands in for the names that device code took from them.

A stand-in is given only to a source that uses its name and does not declare it itself.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator

from jaxkern._source import standard

FOLDER = "jaxkern/"
"""The compiler knows jaxkern's own headers by names that start with this."""

_PYTORCH = ("torch/", "ATen/", "c10/", "THC/", "TH/", "caffe2/")
_HOST_HEADERS = re.compile(
    r"""(pybind11|nanobind|numpy|sys|bits|nvtx3|xla|boost|gtest|opencv2|tensorflow|GL|arpa
    |netinet)/.*|(cublas|cudnn|cufft|cusparse|cusolver|nccl|nvml|nvrtc|nvToolsExt|cuda_profiler_api
    |cudaProfiler|cudaTypedefs|cuda_gl_interop)\w*\.h
    |(Python|curand|omp|mpi|pthread|unistd|dirent|dlfcn|fcntl|getopt|glob|windows|io|malloc|memory
    |c?errno|c?time|c?signal|c?ctype|c?locale|strings|x86intrin|[eix]mmintrin)\.h
    |thrust/(host_vector|device_\w+|execution_policy|sort|scan|reduce|copy|fill|transform
    |sequence|unique)\.h|cub/(device/\w+|util_allocator)\.cuh
    |any|atomic|bitset|cctype|cerrno|charconv|chrono|clocale|condition_variable|csignal|ctime|deque
    |exception|filesystem|format|forward_list|fstream|future|iomanip|ios|iosfwd|iostream|istream
    |list|locale|map|memory|mutex|ostream|queue|random|regex|set|shared_mutex|sstream|stack
    |stdexcept|streambuf|string|string_view|system_error|thread|typeindex|typeinfo|unordered_map
    |unordered_set|valarray|variant|vector""",
    re.VERBOSE,
)
_HOST_API = re.compile(
    r"""Tensor(Options)?|TORCH_\w+|AT_(DISPATCH|ERROR|ASSERT)\w*|PYBIND11_MODULE|cout|cerr|fprintf
    |cudaStream_t|cuda(Malloc|Free|Memcpy|Memset|GetLastError|DeviceSynchronize)\w*""",
    re.VERBOSE,
)
_REPLACED = {
    "cub/cub.cuh": "cub.h",
    "thrust/complex.h": "thrust_complex.h",
    "cuda.h": "cuda.h",
}
_BUILT_IN = ("device_launch_parameters.h", "device_functions.h", "cuda_runtime_api.h")

_BY_WORD = (  # Names that say which header they need.
    (r"__half2?|__float2half\w*|__half2float|nv_half2?", "<cuda_fp16.h>"),
    (r"(__)?nv_bfloat162?|__float2bfloat16\w*|__bfloat162float", "<cuda_bf16.h>"),
    (r"__nv_fp8\w+", "<cuda_fp8.h>"),
    (r"__nv_fp4\w+", "<cuda_fp4.h>"),
    (r"(make_)?cu(Float|Double)?Complex", "<cuComplex.h>"),
    (r"cufft((Double)?(Complex|Real)|(JIT)?Callback(Load|Store)[CZRD])", f'"{FOLDER}cufft.h"'),
    (r"CUtensorMap", f'"{FOLDER}cuda.h"'),
    (r"cuda::std::complex", "<cuda/std/complex>"),
    (r"thrust::complex", f'"{FOLDER}thrust_complex.h"'),
    (r"(at|c10|torch)::(Half|BFloat16)", f'"{FOLDER}torch_half.h"'),
    (r"c10::complex", f'"{FOLDER}torch_complex.h"'),
    (r"gpuAtomic\w+", f'"{FOLDER}torch_atomics.h"'),
)
_BY_WORD_WITH_PYTORCH = (  # PyTorch's headers bring these along.
    (r"half2?", "<cuda_fp16.h>"),
    (r"Half|BFloat16", f'"{FOLDER}torch_half.h"'),
    (r"atomicAdd|fastAtomicAdd", f'"{FOLDER}torch_atomics.h"'),
    (
        r"""C10_\w+|CUDA_KERNEL_\w+|WARP_(SHFL\w*|BALLOT)|\w*TensorAccessor\d*|acc_type|opmath_type
        |ceil_div|round_up|THCCeilDiv""",
        f'"{FOLDER}torch.h"',
    ),
)


def is_pytorch(header: str) -> bool:
    return header.startswith(_PYTORCH)


def is_host_only(header: str) -> bool:
    return is_pytorch(header) or bool(_HOST_HEADERS.fullmatch(header))


def names_host_api(tokens: Iterable[str]) -> bool:
    """Whether the tokens use something that exists on the host alone."""
    return any(map(_HOST_API.fullmatch, set(tokens)))


def substitute(header: str) -> str | None:
    """The header to include in place of this one, "" for nothing, or None to leave it be."""
    if header in _REPLACED:
        return FOLDER + _REPLACED[header]
    return "" if header in standard.HEADERS or header in _BUILT_IN or is_host_only(header) else None


def prelude(words: Collection[str], declared: Collection[str], included: Collection[str]) -> str:
    """The text that supplies `words`, which are plain or qualified names, ahead of the source."""
    rules = _BY_WORD + _BY_WORD_WITH_PYTORCH * any(map(is_pytorch, included))
    if any(header.startswith("cublas") for header in included):
        rules += _BY_WORD_WITH_PYTORCH[:1]
    text = "\n".join(word for word in words if word not in declared)
    headers = [
        header
        for pattern, header in rules
        if header[1:-1] not in included and re.search(f"^(?:{pattern})$", text, re.M | re.X)
    ]
    library, lines = standard.supply(words, declared)
    return "".join(f"#include {h}\n" for h in dict.fromkeys(headers + library)) + lines


def closure(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The names and texts of the stand-ins that `texts` include, at any depth."""
    queue, seen = list(texts), set()
    for text in queue:
        for name in re.findall(f'["<]{FOLDER}(\\w+\\.h)[">]', text):
            if name not in seen and name in _available():
                seen.add(name)
                with open(os.path.join(_DIRECTORY, name), encoding="utf-8") as stream:
                    queue.append(stream.read())
                yield FOLDER + name, queue[-1]


_DIRECTORY = os.path.join(os.path.dirname(__file__), "include")


@functools.cache
def _available() -> list[str]:
    return os.listdir(_DIRECTORY)
