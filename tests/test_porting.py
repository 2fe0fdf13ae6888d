"""Files written for nvcc, with host code and PyTorch's headers, work as they are."""

import jax.numpy as jnp
import numpy as np
import pytest
from source_support import compute, values, write

import jaxkern as jk

EXTENSION = {
    "scale.cu": r"""
        #include <torch/extension.h>
        #include <ATen/cuda/CUDAContext.h>
        #include <cublas_v2.h>
        #include <cuda.h>
        #include <vector>
        #include "util.h"
        using namespace torch::indexing;
        using Tensors = std::vector<at::Tensor>;
        static cublasHandle_t handle;
        float staging[1 << 26];

        template <typename scalar_t>
        __global__ void scale(const scalar_t* x, scalar_t* y, const int64_t n) {
          CUDA_KERNEL_LOOP(i, n) { y[i] = twice(x[i]) + 1; }
        }

        template <typename scalar_t> void launch(at::Tensor x) {
          scale<scalar_t> << <1, 32, 0, at::cuda::getCurrentCUDAStream() >> > (nullptr, nullptr, 0);
        }
        template void launch<float>(at::Tensor);
        torch::Tensor scale(torch::Tensor x) {
          CHECK(x);
        #define LATE 3
          AT_DISPATCH_FLOATING_TYPES(x.type(), "scale", ([&] { launch<scalar_t>(x); }));
          return x;
        }
        __global__ void late(int* out) { *out = LATE + __LINE__; }
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", &scale); }
        int main(int argc, char** argv) try { std::cout << '}'; } catch (...) {}
    """,
    "util.h": r"""
        #pragma once
        #define CHECK(x) TORCH_CHECK(x.is_cuda(), #x " must be on the GPU")
        inline std::string describe(const at::Tensor& x) { return x.toString(); }
        template <class T> C10_HOST_DEVICE T twice(T x) { return x * 2; }
        struct Timer { std::chrono::seconds start; Timer() : start{0} {} };
    """,
}


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    return jk.Module.from_file(write(tmp_path_factory.mktemp("extension"), EXTENSION))


@pytest.mark.parametrize(
    ("dtype", "spelling"),
    [("float32", "float"), ("float16", "c10::Half"), ("bfloat16", "c10::BFloat16")],
)
def test_a_pytorch_extension_runs_unchanged(extension, dtype, spelling):
    x = jnp.arange(50, dtype=dtype)
    assert extension.scale(1, 32)(x, jk.out(x), 50).tolist() == list(range(1, 100, 2))
    assert extension.scale[x.dtype].signature[1].type == spelling + "*"


def test_line_numbers_and_macros_outlive_the_host_code_around_them(extension):
    assert values(extension.late) == [3 + 28]


def test_the_log_lists_what_was_dropped(extension):
    log = extension.late.log
    for line in [
        "dropped host-only includes: ATen/cuda/CUDAContext.h, cublas_v2.h, torch/extension.h",
        "util.h:4: dropped function `describe`: host code",
        "util.h:6: dropped type `Timer`: ",
        "scale.cu:18: dropped function `launch`",
        "scale.cu:30: dropped function `main`",
    ]:
        assert line in log
    assert "twice" not in log
    assert "staging" not in extension.late.ptx


HOST = "#include <torch/extension.h>\nvoid host(torch::Tensor x) {}\n"


@pytest.mark.parametrize(
    "device_code",
    [
        # A specialisation that a macro makes, along with host code.
        """template <class T> __device__ int f(T) { return 0; }
        #define BOTH(T) void run_##T(at::Tensor) {} template <> __device__ int f(T) { return 7; }
        BOTH(float)""",
        "#define HD __host__ __device__\nHD int f(float) { return 7; }\nint f(at::Tensor) {}",
        "constexpr int g() { return 7; }\n__device__ int f(float) { return g(); }",
        "inline int g() { return 7; }\nstatic int f(float) { return g(); }",
        "__device__ int f(double) { return 0; }\ninline int f(float) { return 7; }",
        "__device__ int f(float);\nint f(float) { return 7; }",
        """struct A { int v; A(at::Tensor t) : v(t.size(0)) {} __device__ A(int v) : v{v} {}
                      void print() const { std::cout << v; } std::string name(); };
        std::string A::name() { return "a"; }
        std::ostream& operator<<(std::ostream& s, A a) { return s << a.v; }
        __device__ int operator+(A a, A b) { return a.v + b.v; }
        __device__ int f(float) { return A(3) + A(4); }""",
        """template <class T> struct Size { static constexpr int value = 0; };
        template <> struct Size<at::Float8_e5m2> { static constexpr int value = 1; };
        template <> struct Size<float> { static constexpr int value = 7; };
        __device__ int f(float) { return Size<float>::value; }""",
        """__device__ void unused(at::PhiloxCudaState state) {}
        __device__ int f(float) { return 7; }""",
        """void init(float* x) { x[0] = rand(); }
        __device__ int f(float) { int init = 7; return init; }""",
        """using namespace std::chrono;
        using std::vector;
        const std::string name = "x";
        __device__ int f(float) {
          int vector = 3, name = 4, size = 9; return std::min(vector + name, size); }""",
        """#ifdef _WIN32
        void a(int x) {
        #else
        void a() {
        #endif
          exit(1); }
        __device__ int f(float) { return 7; }""",
    ],
)
def test_device_code_that_a_kernel_may_use_is_kept(device_code):
    assert compute(["f(1.f)"], HOST + device_code) == [7]


@pytest.mark.parametrize(
    "faulty",
    [
        "template <class T> __device__ int f(T) { return 0; }\n"
        "template <> __device__ int f(float) { return typo; }",
        "template <class T> __device__ int f(T) { return 0; }\n"
        "template <> __device__ int f(typo) { return 1; }",
        "__device__ int f(double) { return 0; }\n__device__ int f(float) { return typo; }",
        "__device__ int f(double) { return 0; }\nint f(float) { return typo; }",
        "int f(float) { return typo; }",
        "int f(double) { return 0; }\nint f(float) { return typo; }",
        "template <class T> __device__ int f(T) { return 0; }\n"
        "template <> int f(float) { int Tensor; return typo; }",
        "struct A { typo a; int b; };\n__device__ int f(float) { return sizeof(A); }",
        "struct A { int v = 0; A() { v = typo; } };\n__device__ int f(float) { return A().v; }",
        "struct B { __device__ int g() { return 0; } };\n"
        "struct A : B { int g() { return typo; } };\n__device__ int f(float) { return A().g(); }",
        "namespace n { __device__ int f(float) { return 0; } }\n"
        "__device__ int f(double) { return 1; }\nusing n::typo;\nusing typo::f;",
    ],
)
def test_faulty_code_that_a_kernel_may_use_is_reported_not_dropped(faulty):
    with pytest.raises(jk.CompileError, match="typo"):
        compute(["f(1.f)"], HOST + faulty)


def test_a_faulty_kernel_among_host_code_reports_its_own_error():
    with pytest.raises(
        jk.CompileError, match=r'line 6 of the source.*"typo" is undefined'
    ) as caught:
        compute(["typo"], HOST + "struct Plan { at::Tensor t; };\n")
    assert "Tensor" not in str(caught.value)


def test_host_members_alone_are_dropped():
    before = "struct A { int v = 7; __host__ void show() {} void check() { throw v; } };"
    assert compute(["A().v"], before) == [7]


def test_a_type_that_holds_host_objects_is_named_when_a_kernel_needs_it():
    with pytest.raises(jk.CompileError, match=r"line 3 of the source.*\n.*std::vector<int> v"):
        compute(["sizeof(A)"], HOST + "struct A { std::vector<int> v; };")


def test_a_call_of_host_code_says_that_it_was_dropped():
    with pytest.raises(jk.CompileError, match=r"`g`, at .*, was dropped: host code"):
        compute(["g()"], "__host__ int g() { return 1; }")


@pytest.mark.parametrize(
    "own",
    [
        "float expf(int x) { return misspelt(x); }",
        "namespace mine { float expf(int x) { return misspelt(x); } } using mine::expf;",
    ],
)
def test_a_faulty_function_does_not_give_way_to_cudas_of_that_name(own):
    with pytest.raises(jk.CompileError, match="misspelt"):
        compute(["expf(2)"], HOST + own)


def test_host_code_may_have_the_name_of_a_function_that_the_kernel_takes_from_cuda():
    own = "namespace mine { float rsqrtf(float x) { return std::vector<float>(1, x)[0]; } }"
    assert compute(["rsqrtf(0.25f)"], HOST + own) == [2]


def test_a_header_read_twice_keeps_its_device_code(tmp_path):
    files = {
        "k.cu": """
            #define SPACE static
            #define NAME on_host
            #include "body.h"
            #undef SPACE
            #undef NAME
            #define SPACE __device__
            #define NAME on_device
            #include "body.h"
            __global__ void k(int* out) { *out = on_device(); }""",
        "body.h": "SPACE int NAME() { return 7; }",
    }
    assert values(jk.Module.from_file(write(tmp_path, files)).k) == [7]


def test_a_source_that_needs_no_help_gets_none():
    source = "#include <stdio.h>\n__global__ void k(int* x) { int half = 2; *x = half; }"
    kernel = jk.Module(source).k
    assert kernel.log == ""
    assert ".global ." not in kernel.ptx


def test_a_static_variable_takes_symbols():
    cu = jk.Module("""
        static __constant__ float table[2] = {1, 2};
        namespace { __device__ int count; }
        __global__ void k(float* out) { *out = table[1] + count; }
        void upload(float* x) { cudaMemcpyToSymbol(table, x, 8); }""")
    symbols = {"table": np.float32([0, 5]), "count": np.int32(2)}
    assert cu.k(1, 1, symbols=symbols)(jk.out((1,))).tolist() == [7]
