"""What jaxkern decides about a text, the compiler confirms; and what it cannot keep, it reports."""

import jax.numpy as jnp
import numpy as np
import pytest
from source_support import compute, values, write

import jaxkern as jk
from jaxkern._compile.unit import from_text

HOST = "#include <torch/extension.h>\nvoid host(torch::Tensor x) {}\n"


def test_host_code_behind_a_macro_of_cudas_is_dropped():
    before = """#include <cuda_fp16.h>
        #ifdef __CUDA_FP16_H__
        void complain() { fprintf(stderr, "%s", cudaGetErrorString(cudaGetLastError())); }
        #define SPACE __device__
        #else
        #define SPACE __host__
        #endif
        __device__ int f(double) { return 1; }
        SPACE int f(float) { return 2; }"""
    assert compute(["f(1.f)"], before) == [2]


def test_a_template_is_deduced_from_the_branch_that_the_compiler_takes():
    cu = jk.Module("""
        #ifdef cudaHostAllocMapped
        template <class Y, class X> __global__ void k(const X* x, Y* y) { *y = 10 * sizeof(X); }
        #else
        template <class X, class Y> __global__ void k(const X* x, Y* y) { *y = 0; }
        #endif""")
    assert cu.k(1, 1)(jnp.ones(1, jnp.int16), jk.out(1, jnp.int32)).tolist() == [20]


def test_a_faulty_condition_is_reported():
    with pytest.raises(jk.CompileError, match=r"division by zero\n *#if 1 / ZERO\n"):
        compute(["1"], "#define ZERO 0\n#if 1 / ZERO\n#endif")


def test_a_macros_call_that_cannot_be_taken_apart_is_refused():
    before = """constexpr int N = 1;
        #define N (N + 1)
        #define BOTH __device__ int f() { return N; } void launch() { cudaFree(0); }
        BOTH"""
    with pytest.raises(jk.CompileError, match="cannot take this macro's call apart"):
        compute(["f()"], before)


def test_popping_a_macro_of_cudas_is_refused():
    before = '#pragma push_macro("NULL")\n#undef NULL\n#pragma pop_macro("NULL")'
    with pytest.raises(jk.CompileError, match="cannot restore this macro"):
        compute(["1"], before)


def test_extreme_integers_keep_their_value_as_macros():
    defines = {"LEAST": -(2**63), "MOST": 2**64 - 1}
    assert compute(["LEAST < 0", "MOST > 0"], defines=defines) == [1, 1]


@pytest.mark.parametrize("ctype", ["long", "long long", "int64_t"])
def test_an_int64_array_selects_the_specialisation_that_the_source_has(ctype, x64):
    cu = jk.Module(f"""
        template <class T> constexpr int bits = 0;
        template <> constexpr int bits<{ctype}> = 64;
        template <class T> __global__ void k(T* y, int64_t n) {{
          y[0] = bits<T>, y[1] = bits<U>;
        }}""")
    assert cu.define(U=np.int64).k(1, 1)(jk.out(2, np.int64), 0).tolist() == [64, 64]


def test_a_source_that_needs_int64_to_be_long_long_still_compiles(x64):
    source = "__global__ void k(uint64_t* y) { atomicAdd(y, bits<int64_t>); }"
    plain = "template <class T> constexpr int bits = 7;\n"
    assert values(jk.Module(plain + source).k) == [7]
    with pytest.warns(UserWarning, match=r"differs from nvcc: .* int64_t is `long long`"):
        values(jk.Module(plain + "template <> constexpr int bits<long> = 1;\n" + source).k)


def test_code_for_gcc_that_nvrtc_lacks_gives_way_with_a_warning():
    before = """#ifdef __GNUC__
        #define TWICE(x) ({ auto y = x; y + y; })
        #else
        #define TWICE(x) (2 * (x))
        #endif"""
    with pytest.warns(UserWarning, match=r"differs from nvcc: .*__GNUC__"):
        assert compute(["TWICE(2)"], before) == [4]


def test_pow_may_also_be_a_name_of_the_sources():
    cu = jk.Module("""
        #define MAKE(name) NAMED(name)
        #define NAMED(name) __device__ float my_##name(float x) { return name(x, 2); }
        MAKE(pow)
        struct P { float pow; };
        __global__ void k(P p, float* y) {
          y[0] = my_pow(p.pow), y[1] = sizeof(std::pow(1.f, 2));
        }""")
    assert cu.k(1, 1)({"pow": 3}, jk.out(2)).tolist() == [9, 8]


def test_what_only_nvcc_accepts_is_rewritten():
    before = """struct A { static constexpr int n = 4; };
        __device__ float sum(const float* p) { return p[0] + p[1]; }
        __device__ float f(const A& a) { constexpr int n = a.n; return sum((float[2]){n, 1}); }"""
    assert compute(["f(A())"], before) == [5]


def test_a_class_of_tensors_gives_its_constants_and_is_viewed():
    cu = jk.Module(f"""{HOST}
        struct Batch : torch::CustomClassHolder {{
          static constexpr int kTerms = 5;
          at::Tensor x;
        }};
        struct Plan {{ enum {{ kSteps = 2 }}; Batch batch; int n; }};
        struct View {{ View(Batch& b) : y(b.x.data_ptr<float>()) {{}} float* y; }};
        __global__ void k(View view) {{ *view.y = Batch::kTerms * Plan::kSteps; }}
        __global__ void peek(float* y) {{ *y = reinterpret_cast<Plan*>(y)->n; }}""")
    assert cu.k(1, 1)({"y": jk.out(1)}).tolist() == [10]
    with pytest.raises(jk.CompileError, match=r"(?s)no member \"n\".*hold data of the host's"):
        values(cu.peek)


def test_pytorchs_tensor_info_generator_state_and_own_shuffles():
    cu = jk.Module("""#include <ATen/cuda/detail/TensorInfo.cuh>
        template <class T> __device__ T WARP_SHFL(T x, int lane) { return x + lane; }
        __global__ void k(at::PhiloxCudaState state, int* y) {
          using namespace at::cuda::detail;
          TensorInfo<int, int> x{y, {2, 3}, {1, 2}, 2};
          y[0] = IndexToOffset<int, int, -1>::get(4, x), y[1] = WARP_SHFL(1, 2) + WARP_BALLOT(1, 1);
          y[2] = std::get<1>(at::cuda::philox::unpack(state));
        }""")
    assert cu.k(1, 1)({"offset_": {"val": 9}}, jk.out(3)).tolist() == [3, 4, 9]


def test_the_functions_of_dependent_launch_need_no_include():
    source = """__global__ void k() {
        cudaGridDependencySynchronize(); cudaTriggerProgrammaticLaunchCompletion(); }"""
    with jk.options(arch="sm_90a"):
        assert jk.Module(source).k.ptx.count("griddepcontrol") == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("__global__ void c() {}\n__global__ void k() { c<<<1, 1>>>(); }", "dynamic parallelism"),
        ("texture<float, 1> t;\n__global__ void k() { tex1Dfetch(t, 0); }", "Textures and surf"),
        ("__global__ void k(int* y) { *y = ({ 1; }); }", "GNU's extensions"),
        ("#include <hdf5.h>\n#if H5_AT(1)\n#endif\n__global__ void k() {}", 'defines={"H5_AT'),
        ("struct P { int a; };\n__global__ void k(P* p) { *p = {.a = 1}; }", "-std=c.*20"),
    ],
)
def test_what_is_not_supported_is_named(source, message):
    with pytest.raises(jk.CompileError, match=message):
        jk.Module(source).k.ptx  # noqa: B018


def library(folder, more=""):
    """A folder of headers that is large enough to be skimmed."""
    padding = f"// {'-' * 97}\n" * 3000
    text = """#define LIB_FUNCTION __device__ inline
        namespace lib {
        template <class T> struct Traits { static constexpr int n = 1; };
        template <class T> struct Args { const T* x; };
        template <class T> LIB_FUNCTION int count(T) { return std::max(Traits<T>::n, 0); }
        LIB_FUNCTION float twice(float x) { return 2 * x; }
        }
        """
    return {"include_dirs": [write(folder, {"lib/all.h": text + more + padding}).parents[1]]}


@pytest.mark.parametrize("more", ["", "inline void log(std::string s) { std::cout << s; }\n"])
def test_a_large_library_works_as_a_small_one_does(tmp_path, more):
    source = """#include <lib/all.h>
        template <class T> __global__ void k(lib::Args<T> a, int* y) { *y = lib::count(*a.x); }"""
    settings = library(tmp_path, more)
    cu = jk.Module(source, **settings)
    assert cu.k(1, 1)({"x": jnp.ones(1)}, jk.out(1)).tolist() == [1]
    assert "lib::twice" in dir(cu)
    assert "twice" not in from_text(source, **settings).source.scan("sm_80").stream.texts


def test_a_faulty_specialisation_that_only_a_library_names_is_reported(tmp_path):
    before = f"""{HOST}#include <lib/all.h>
        template <> struct lib::Traits<float> {{ static constexpr int n = typo; }};"""
    with pytest.raises(jk.CompileError, match="typo"):
        compute(["lib::count(1.f)"], before, **library(tmp_path))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-16", "\r\n"), ("ascii", "\r")])
def test_ptx_may_be_saved_as_a_source_may(encoding, newline):
    ptx = jk.Module('extern "C" __global__ void k(float* y) { *y = 2; }').k.ptx
    assert values(jk.load(ptx.replace("\n", newline).encode(encoding)).k, 1, np.float32) == [2]


def test_a_folder_with_cudas_headers_is_searched_for_others(tmp_path):
    write(tmp_path, {"library.h": "#define V 2", "cuda_runtime.h": "#error"})
    before = "#include <library.h>\n#include <cuda_runtime.h>"
    assert compute(["V"], before, include_dirs=[tmp_path]) == [2]


NAMESAKES = """#include <vector>
    namespace util {
    struct Table { Table(int n) : size(n) { std::vector<int> v(n); } int size; };
    template <class T> struct pair : std::iterator<int, T> { T first; };
    }
    __device__ int f(double) { return 1; }
    __host__ __device__ int f(float x) { return std::to_string(x).size(); }
    """


def test_host_code_that_shares_names_with_a_kernel_is_left_out():
    before = NAMESAKES + "__device__ int g() { int pair = 2, Table = 3; return pair * Table; }"
    assert compute(["g() + f(1.)"], before) == [7]


@pytest.mark.parametrize("use", ["f(1.f)", "sizeof(util::pair<int>)"])
def test_a_real_use_of_such_code_is_reported(use):
    with pytest.raises(jk.CompileError, match='namespace "std" has no member'):
        compute([use], NAMESAKES)


def test_a_prototype_without_a_definition_does_not_hide_its_namesake():
    cu = jk.Module("__global__ void k(int* y, int n);\n__global__ void k(int* y) { *y = 3; }")
    assert values(cu.k) == [3]


def test_a_class_may_hold_one_that_holds_data_of_the_hosts():
    before = """#include <vector>
        template <class T, class A> struct Buffer { std::vector<T> data; };
        template <class T> struct Pool;
        template <class T> using Array = Buffer<T, Pool<T>>;
        struct Index { struct Built { Array<int> keys; }; struct Entry { int a, b; }; };
        struct List { typedef std::shared_ptr<int> Item; Item first; enum { kMost = 5 }; };
        template <class T> struct Block { void clear() { cudaMemset(data, 0, 4); } T* data; };
        template <class T> struct Image : Block<T> { using Block<T>::clear; int width; };
        template <class T> struct Volume { std::vector<T> all; T& operator()(int i); };
        template <class T> T& Volume<T>::operator()(int i) { return all[i]; }
        inline float pick(const std::vector<float>& all) { return all[0]; }
        __device__ float pick(float x) { return x; }"""
    assert compute(["sizeof(Index::Entry)", "pick(2)", "List::kMost"], before) == [8, 2, 5]
    assert compute(["sizeof(Image<int>)"], before) == [16]


def test_a_library_for_the_host_may_share_its_names_with_cudas():
    overloads = "".join(
        f"inline Big sqrt(Big x, char (*)[{n}]) {{ return unknown(x); }}\n" for n in range(1, 13)
    )
    headers = {"big.h": f"struct Big {{}};\n{overloads}inline int sqrt(short) {{ return 7; }}"}
    before = '#include <vector>\n#include "big.h"'
    assert compute(["sqrt(4.f)"], before, headers=headers) == [2]
    with pytest.raises(jk.CompileError, match="sqrt"):
        compute(["sqrt(short(4))"], before, headers=headers)
