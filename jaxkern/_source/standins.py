"""Which headers are left out, and what stands in for the names that device code took from them.

A stand-in is given only to a source that uses its name and does not declare it itself.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator

from jaxkern._source import constants, standard
from jaxkern._source.tokens import words

FOLDER = "jaxkern/"
"""The compiler knows jaxkern's own headers by names that start with this."""

_DIRECTORY = os.path.join(os.path.dirname(__file__), "include")
_PYTORCH = ("torch/", "ATen/", "c10/", "THC/", "TH/", "caffe2/")
# What any Linux has of the C and C++ libraries and of POSIX, and no kernel needs. Names such as
# error.h and search.h are left out, since a project's own header is the likelier meaning.
_SYSTEM_HEADERS = r"""(?x)
    (sys|bits|arpa|net|netinet|linux|asm|experimental|ext|tr1|parallel)/.*
    |(omp|pthread|unistd|dirent|dlfcn|fcntl|getopt|glob|malloc|memory|errno|time|signal|ctype|locale
    |strings|aio|alloca|byteswap|cpuid|cxxabi|endian|execinfo|features|fnmatch|ftw|grp|iconv|ifaddrs
    |langinfo|libgen|libintl|mm_malloc|netdb|poll|pwd|regex|sched|semaphore|setjmp|spawn|sysexits
    |syslog|termios|uchar|ucontext|utime|values|argp|fts|iso646|mcheck|mntent|mqueue|openacc|pty
    |quadmath|stdatomic|stdio_ext|syscall|termio|ulimit|utmpx?
    |wchar|wctype|wordexp|x86intrin|[abeinpstwx]?mmintrin)\.h
    |any|atomic|barrier|bitset|c(ctype|errno|iso646|locale|setjmp|signal|time|uchar|wchar|wctype)
    |charconv|ccomplex|chrono|codecvt|compare|condition_variable|coroutine|deque|exception|execution|expected
    |filesystem|format|forward_list|fstream|future|iomanip|ios|iosfwd|iostream|istream|latch|list
    |locale|map|memory|memory_resource|mutex|ostream|print|queue|random|ranges|regex
    |scoped_allocator|semaphore|set|shared_mutex|source_location|sstream|stack|stacktrace|stdexcept
    |stop_token|streambuf|string|string_view|strstream|syncstream|system_error|thread|typeindex
    |typeinfo|unordered_map|unordered_set|valarray|variant|vector"""
_HOST_LIBRARIES = r"""(?x)
    (pybind11|nanobind|numpy|nvtx3|xla|boost|gtest|gmock|catch2|opencv2?|tensorflow|GL|GLFW|GLUT|EGL
    |glad|SDL[23]?|X11|vulkan|glog|gflags|google|absl|fmt|spdlog|nlohmann|yaml-cpp|tbb|gsl)/.*
    |(cublas|cudnn|cufft|cusparse|cusolver|cutensor|cufile|cupti|nccl|npp|nvml|nvrtc|nvjpeg|NvInfer
    |nvToolsExt|cuda_profiler_api|cuda_occupancy|cudaProfiler|cudaTypedefs|cudaE?GL
    |cuda_e?gl_interop)\w*\.h
    |(Python|curand|mpi|mex|tmwtypes|hdf5|H5Cpp|netcdf|fftw3|cblas|lapacke|zlib|png|jpeglib|tiffio|windows|io
    |conio)\.h
    |thrust/(?!(tuple|pair|functional|complex|version)\.h).*|cub/(device/\w+|util_allocator)\.cuh"""
_AFTER_GCC_12 = ("format", "print")
_HOST_API = r"""(?x)
    Tensor(Options)?|TORCH_\w+|AT_(DISPATCH|ERROR|ASSERT)\w*|PYBIND11_MODULE|cout|cerr|fprintf
    |[io](f|string)?stream|cudaStream_t|cuda(Malloc|Free|Memcpy|Memset|GetLastError|DeviceSynchronize)\w*"""
_HOST_TYPES = {
    "std": r"vector|(w|basic_)?string|string_view|(unordered_)?(map|set)|list|deque|queue|function"
    r"|variant|any|atomic|allocator|bad_alloc|(shared|unique|weak)_ptr|(basic_)?[io]*(f|string)?stream|cout|cerr"
    r"|chrono|mutex|thread|mt19937(_64)?|multi(map|set)|stack|priority_queue|filesystem|\w+_error|exception",
    **dict.fromkeys(
        ("at", "c10", "torch"),
        r"Tensor(Options|List|Base)?|optional|Device|(Sym)?IntArrayRef|ArrayRef|intrusive_ptr|IValue|Dict"
        r"|autograd|Generator",
    ),
    **dict.fromkeys(("py", "pybind11"), r"\w+"),
    "thrust": r"(device|host)_vector",
}
_REPLACED = {"cub/cub.cuh": "cub.h", "thrust/complex.h": "thrust_complex.h", "cuda.h": "cuda.h"}
_REPLACED |= dict.fromkeys(("assert.h", "cassert"), "assert.h")
_BUILT_IN = words("""
    device_launch_parameters.h device_functions.h cuda_runtime_api.h driver_functions.h
    channel_descriptor.h texture_fetch_functions.h cuda_texture_types.h
""")


def _each(header: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), header)


_BY_NAME = {
    **_each("cuda_fp16.h", "__half __half2 __float2half __half2float nv_half"),
    **_each("cuda_bf16.h", "__nv_bfloat16 __nv_bfloat162 nv_bfloat16 nv_bfloat162"),
    **_each("cuda_bf16.h", "__float2bfloat16 __bfloat162float"),
    **_each("cuda_fp8.h", "__nv_fp8_e4m3 __nv_fp8_e5m2 __nv_fp8_e8m0"),
    **_each("cuComplex.h", "cuComplex cuFloatComplex cuDoubleComplex"),
    **_each("cuComplex.h", "make_cuComplex make_cuFloatComplex make_cuDoubleComplex"),
    **_each("cuda/std/complex", "cuda::std::complex"),
    **_each(FOLDER + "cufft.h", "cufftReal cufftDoubleReal cufftComplex cufftDoubleComplex"),
    **{
        f"cufft{jit}Callback{kind}{letter}": FOLDER + "cufft.h"
        for jit, kind, letter in itertools.product(("", "JIT"), ("Load", "Store"), "CZRD")
    },
    **_each(FOLDER + "std_algorithm.h", "thrust::swap"),
    **_each(FOLDER + "cuda.h", "CUtensorMap"),
    **_each(FOLDER + "expansion.h", "__JK_EXPANDS_TO __JK_NOTHING"),
    **_each(FOLDER + "dependent_launch.h", "cudaGridDependencySynchronize"),
    **_each(FOLDER + "dependent_launch.h", "cudaTriggerProgrammaticLaunchCompletion"),
    **_each(FOLDER + "thrust_complex.h", "thrust::complex"),
    **_each(FOLDER + "cub_legacy.h", "cub::Sum cub::Max cub::Min cub::Difference cub::Equality"),
    **_each(FOLDER + "cub_legacy.h", "cub::LaneId cub::CTA_SYNC cub::WARP_SYNC"),
    **_each(FOLDER + "torch_half.h", "at::Half at::BFloat16 c10::Half c10::BFloat16"),
    **_each(FOLDER + "torch_complex.h", "c10::complex"),
    **_each(FOLDER + "torch_atomics.h", "gpuAtomicAdd gpuAtomicAddNoReturn gpuAtomicMul"),
    **_each(FOLDER + "torch_atomics.h", "gpuAtomicMax gpuAtomicMin"),
}
# These may not compile with every version of CUDA, so only a kernel that needs one gets it.
_IF_NEEDED = {
    f"thrust::{prefix}{kind}_iterator": f"thrust/iterator/{kind}_iterator.h"
    for kind in words(
        "constant counting discard permutation reverse transform transform_output zip"
    )
    for prefix in ("", "make_")
}
_IF_NEEDED |= _each(FOLDER + "thrust_sequential.h", "thrust::seq thrust::device")
_IF_NEEDED |= {
    f"thrust::{name}": FOLDER + "thrust_random.h"
    for name in words("random default_random_engine minstd_rand minstd_rand0")
}
_IF_NEEDED |= _each("thrust/pair.h", "thrust::pair thrust::make_pair")
_IF_NEEDED |= _each("thrust/tuple.h", "thrust::tuple thrust::make_tuple thrust::get thrust::tie")
_IF_NEEDED |= {
    f"thrust::{name}": "thrust/functional.h"
    for name in words("plus minus multiplies divides less greater equal_to maximum minimum")
}
# A struct of parameters may hold the host's handles, which have these sizes.
_HANDLES = {
    **{f"CU{kind}": f"struct CU{kind}_st*" for kind in ("stream", "event", "array")},
    **{"CUcontext": "struct CUctx_st*", "CUmodule": "struct CUmod_st*", "CUdevice": "int"},
    **{"CUfunction": "struct CUfunc_st*", "cufftHandle": "int", "FILE": "struct _IO_FILE"},
    **{f"{n}Handle_t": f"struct {n}Context*" for n in ("cublas", "cublasLt", "cusparse", "cudnn")},
    **{"cusolverDnHandle_t": "struct cusolverDnContext*", "ncclComm_t": "struct ncclComm*"},
    "curandGenerator_t": "struct curandGenerator_st*",
}
_WITH_CUBLAS = _each("cuda_fp16.h", "half half2")
_WITH_PYTORCH = {
    **_WITH_CUBLAS,
    **_each(FOLDER + "torch_half.h", "Half BFloat16"),
    **_each(FOLDER + "torch_atomics.h", "fastAtomicAdd"),
    **_each(FOLDER + "torch.h", "acc_type opmath_type AccumulateType ceil_div round_up"),
    **_each(FOLDER + "torch.h", "CustomClassHolder"),
    **_each(FOLDER + "torch.h", "scalar_value_type ATenCeilDiv WARP_BALLOT WARP_SHFL WARP_SHFL_UP"),
    **_each(FOLDER + "torch.h", "WARP_SHFL_DOWN WARP_SHFL_XOR WarpReduceSum BlockReduceSum"),
    **_each(FOLDER + "torch.h", "TensorAccessor GenericPackedTensorAccessor PackedTensorAccessor"),
    **_each(FOLDER + "torch.h", "PackedTensorAccessor32 PackedTensorAccessor64"),
    **_each(FOLDER + "torch_tensor_info.h", "TensorInfo IndexToOffset MAX_TENSORINFO_DIMS"),
    **_each(FOLDER + "torch_philox.h", "PhiloxCudaState"),
    **_each(FOLDER + "torch_float8.h", "Float8_e4m3fn Float8_e5m2"),
    **_each(FOLDER + "torch_numeric.h", "compat at::_isnan at::_isinf at::numeric_limits c10::pi"),
    **_each(FOLDER + "torch.h", "aligned_vector c10::irange WarpReduceMax"),
}
_LOOP = (
    "for (long long __i = 1ll * blockIdx.x * blockDim.x + threadIdx.x; __i < (n); "
    "__i += 1ll * blockDim.x * gridDim.x) if (type i = __i; true)"
)
_PYTORCH_MACROS = {
    "C10_HOST_DEVICE": " __host__ __device__",
    "C10_DEVICE": " __device__",
    "C10_HOST": " __host__",
    "C10_ALWAYS_INLINE": " __forceinline__",
    "C10_RESTRICT": " __restrict__",
    "C10_UNUSED": " [[maybe_unused]]",
    "C10_LIKELY": "(x) (x)",
    "C10_UNLIKELY": "(x) (x)",
    "C10_WARP_SIZE": " 32",
    "C10_LAUNCH_BOUNDS_1": "(threads) __launch_bounds__(threads)",
    "C10_LAUNCH_BOUNDS_2": "(threads, blocks) __launch_bounds__(threads, blocks)",
    "CUDA_KERNEL_ASSERT": "(...) ((__VA_ARGS__) ? void() : "  # NDEBUG leaves it on.
    "__assertfail(#__VA_ARGS__, __FILE__, __LINE__, __PRETTY_FUNCTION__, 1))",
    "CUDA_KERNEL_ASSERT_MSG": "(holds, message) ((holds) ? void() : "
    "__assertfail(message, __FILE__, __LINE__, __PRETTY_FUNCTION__, 1))",
    "CUDA_KERNEL_LOOP": "(i, n) " + _LOOP.replace("type", "int"),
    "CUDA_KERNEL_LOOP_TYPE": "(i, n, type) " + _LOOP,
    "THCCeilDiv": "(a, b) (((a) + (b) - 1) / (b))",
}
WARP_FUNCTIONS = {
    **{
        f"WARP_SHFL{kind.upper()}": f"__JK_SHUFFLE(WARP_SHFL{kind.upper()}, __shfl{kind}_sync)\n"
        for kind in ("", "_up", "_down", "_xor")
    },
    "WARP_BALLOT": "__device__ inline unsigned WARP_BALLOT(int __vote, unsigned __mask = ~0u) "
    "{ return __ballot_sync(__mask, __vote); }\n",
}
"""PyTorch's, each of which a source may bring itself."""

_WIDTHS = {"": "unsigned", "l": "unsigned long", "ll": "unsigned long long"}
_OF_BITS = {
    "ctz": "trailing",
    "clz": "leading",
    "ffs": "first",
    "popcount": "count",
    "parity": "odd",
}
_GCC = {
    **{
        f"__builtin_{name}{suffix}": f"(...) ::__jk::__{ours}<{ctype}>(__VA_ARGS__)"
        for name, ours in _OF_BITS.items()
        for suffix, ctype in _WIDTHS.items()
    },
    **{
        f"__builtin_bswap{bits}": f"(...) ::__jk::__swapped<unsigned {ctype}>(__VA_ARGS__)"
        for bits, ctype in ((16, "short"), (32, "int"), (64, "long"))
    },
    **{f"__builtin_{name}": f" ::{name}" for name in ("memcpy", "memset")},
    # The casts keep those for doubles from choosing an overload for floats.
    **{f"__builtin_{name}f": f" ::{name}f" for name in standard.UNARY_MATH | {"fma", "pow"}},
    **{f"__builtin_{name}": f"(x) ::{name}(double(x))" for name in standard.UNARY_MATH},
    **dict.fromkeys(
        ("__typeof__", "__typeof", "typeof"), "(...) ::__jk::__bare<decltype(__VA_ARGS__)>"
    ),
    **{
        f"__builtin_{name}": "() __builtin_bit_cast(float, 0x7f800000)"
        for name in ("inff", "huge_valf")
    },
    **{
        f"__builtin_{name}": "() __builtin_bit_cast(double, 0x7ffull << 52)"
        for name in ("inf", "huge_val")
    },
    "__builtin_nanf": "(text) __builtin_bit_cast(float, 0x7fc00000)",
    "__builtin_nan": "(text) __builtin_bit_cast(double, 0xfffull << 51)",
    "__builtin_trap": " __trap",
}


def is_pytorch(header: str) -> bool:
    return header.startswith(_PYTORCH)


def is_host_only(header: str) -> bool:
    patterns = (_SYSTEM_HEADERS, _HOST_LIBRARIES)
    return is_pytorch(header) or any(re.fullmatch(pattern, header) for pattern in patterns)


def is_standard(header: str) -> bool:
    """Whether any Linux has this header, of the C and C++ libraries or of POSIX."""
    is_certain = header.rpartition("/")[0] in ("", "sys") and header not in _AFTER_GCC_12
    return header in standard.HEADERS or (
        is_certain and bool(re.fullmatch(_SYSTEM_HEADERS, header))
    )


def is_host_type(scope: str, name: str) -> bool:
    """Whether `scope::name` exists on the host alone."""
    return scope in _HOST_TYPES and bool(re.fullmatch(_HOST_TYPES[scope], name))


def macro_groups(header: str) -> list[str]:
    """The groups of `constants.macros` that come with a header."""
    return ["float", "stdint"] if is_pytorch(header) else constants.groups_of(header)


def remnant(header: str) -> str:
    """What to include for a header that is left out. `macro_headers` gives the text."""
    return f"{FOLDER}{'_'.join(macro_groups(header)) or 'empty'}.h"


def macro_headers(names: Collection[str], is_long: bool) -> dict[str, str]:
    """The headers that define those of `names` that belong to them, where they are included."""
    texts = {
        f"{FOLDER}{group}.h": "#pragma once\n"
        + "".join(
            f"#undef {name}\n#define {name}{body}\n"
            for name, body in table.items()
            if name in names
        )
        for group, table in constants.macros(is_long).items()
        if group
    }
    return texts | {f"{FOLDER}float_stdint.h": "".join(f'#include "{name}"\n' for name in texts)}


def names_host_api(tokens: Iterable[str]) -> bool:
    """Whether the tokens use something that exists on the host alone."""
    return any(map(re.compile(_HOST_API).fullmatch, set(tokens)))


def substitute(header: str) -> str | None:
    """The header to include in place of this one, "" for nothing, or None to leave it be."""
    if header in _REPLACED:
        return FOLDER + _REPLACED[header]
    is_empty = header in standard.HEADERS or header in _BUILT_IN or is_host_only(header)
    return "" if is_empty else None


def if_needed(used: Collection[str]) -> dict[str, str]:
    """The headers for those of `used` that a kernel gets only if it needs them."""
    return {name: header for name, header in _IF_NEEDED.items() if name in used}


def supply(
    used: set[str], declared: set[str], included: Collection[str], is_long: bool
) -> tuple[list[str], str]:
    """The headers and the lines that define the `used` names, which are plain or qualified."""
    has_pytorch = any(map(is_pytorch, included))
    has_cublas = any(header.startswith("cublas") for header in included)
    table = _BY_NAME | (_WITH_PYTORCH if has_pytorch else _WITH_CUBLAS if has_cublas else {})
    wanted = used - declared
    headers = [h for name, h in table.items() if name in wanted and h not in included]
    if "cupy/cuComplex_bridge.h" in included:  # It gives those names to CuPy's own type.
        headers = [header for header in headers if header != "cuComplex.h"]
    library, lines = standard.supply(used, declared, is_long)
    for name in sorted(wanted.intersection(_GCC)):
        lines += f"#define {name}{_GCC[name]}\n"
        headers.append(FOLDER + "builtins.h")
    lines += "".join(f"typedef {_HANDLES[n]} {n};\n" for n in sorted(wanted.intersection(_HANDLES)))
    lines += "namespace thrust { using std::swap; }\n" * ("thrust::swap" in wanted)
    lines += "namespace at {} namespace c10 {} namespace torch {}\n" * (
        has_pytorch and not {"at", "c10", "torch"} & declared
    )
    lines += "".join(
        text for name, text in WARP_FUNCTIONS.items() if has_pytorch and name in wanted
    )
    if "ATen/cuda/detail/KernelUtils.h" in included and "CUDA_NUM_THREADS" in wanted:
        lines += "namespace at::cuda::detail { constexpr int CUDA_NUM_THREADS = 1024; }\n"
    for name, body in _PYTORCH_MACROS.items():
        lines += f"#define {name}{body}\n" * (has_pytorch and name in wanted)
    return list(dict.fromkeys(headers + library)), lines


def closure(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The names and texts of the stand-ins that `texts` include, at any depth."""
    queue, unread = list(texts), set(os.listdir(_DIRECTORY))
    for text in queue:
        for name in re.findall(f'["<]{FOLDER}(\\w+\\.h)[">]', text):
            if name in unread:
                unread.remove(name)
                with open(os.path.join(_DIRECTORY, name), encoding="utf-8") as stream:
                    queue.append(stream.read())
                yield FOLDER + name, queue[-1]
