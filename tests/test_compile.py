"""Finding kernels, their signatures and templates, constants, macros and options."""

import concurrent.futures
import re

import jax.numpy as jnp
import numpy as np
import pytest
from source_support import compute, declared, values, write

import jaxkern as jk

LARGE = "\n//" + " " * 300_000  # Of a library this large, only the directives are read at first.
NAMED = jk.Module(r"""
extern "C" __global__ void plain(int* out) { *out = 1; }
extern "C" { __global__ void in_block(int* out) { *out = 2; } }
namespace a { namespace b { __global__ void nested(int* out) { *out = 3; } } }
namespace a::c { __global__ void twin(int* out) { *out = 4; } }
namespace d { inline namespace v1 { __global__ void twin(int* out) { *out = 5; } } }
namespace { __global__ void unnamed(int* out) { *out = 6; } }
static __global__ void __launch_bounds__(64, 2) bounded(int* out) { *out = 7; }
#define KERNEL(suffix, value) __global__ void made_##suffix(int* out) { *out = value; }
KERNEL(one, 8) KERNEL(two, 9)
__global__ auto trailing(int* out) -> void { *out = 10; }
namespace e { __global__ void outside(int*); }
__global__ void e::outside(int* out) { *out = 11; }
// __global__ void commented(int* out) {}
#if 0
__global__ void disabled(int* out) { it's not even C++
#endif
__device__ const char* text() { return R"(} __global__ void quoted() {)"; }
""")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("plain", 1), ("in_block", 2), ("a::b::nested", 3), ("nested", 3), ("c::twin", 4)],
        *[("d::v1::twin", 5), ("unnamed", 6), ("bounded", 7), ("made_one", 8), ("made_two", 9)],
        *[("trailing", 10), ("outside", 11)],
    ],
)
def test_a_kernel_is_found_however_it_is_declared(name, value):
    assert values(NAMED[name]) == [value]


def test_only_real_functions_are_listed():
    assert {"plain", "a::b::nested", "made_two", "text"} <= set(dir(NAMED))
    assert not any(hasattr(NAMED, n) for n in ("commented", "disabled", "quoted", "out", "KERNEL"))
    assert NAMED.plain.symbol == "plain"


def test_a_name_in_two_namespaces_must_be_qualified():
    with pytest.raises(jk.ArgumentError, match="any of the functions a::c::twin, d::v1::twin"):
        NAMED.twin  # noqa: B018


def test_an_overloaded_kernel_is_refused_with_its_overloads():
    cu = jk.Module("__global__ void k(int* x) {}\n__global__ void k(float* x) {}")
    with pytest.raises(
        jk.CompileError, match=r"(?s)overloaded.*line 2: .*k\(float\* x\).*template"
    ):
        declared(cu.k)


def test_a_kernel_may_share_its_name_with_one_of_cudas_functions():
    cu = jk.Module("struct P { int n; }; __global__ void norm(P p, int* out) { *out = p.n; }")
    assert cu.norm(1, 1)({"n": 5}, jk.out((1,))).tolist() == [5]


def test_a_source_without_includes_has_all_of_cudas_built_ins():
    source = "__global__ void k(cudaTextureObject_t t, float* y) { *y = tex1Dfetch<float>(t, 0); }"
    assert "tex.1d" in jk.Module(source).k.ptx


def test_an_image_holds_only_its_own_kernel():
    assert NAMED.plain.ptx.count(".entry") == 1
    assert "__jk" not in NAMED.plain.ptx
    assert NAMED.plain.log == ""


def test_a_kernel_may_exist_for_some_targets_only():
    cu = jk.Module("""
        #if __CUDA_ARCH__ < 900
        __global__ void old(int* a) {}
        __global__ void k(int* before) {}
        #else
        __global__ void k(float* since) {}
        #endif""")
    for arch, signature in [("sm_80", "int* before"), ("sm_90a", "float* since")]:
        with jk.options(arch=arch):
            assert declared(cu.k) == signature
    assert "old" in dir(cu)


@pytest.mark.parametrize(
    ("source", "signature"),
    [
        (
            "typedef unsigned long u; using P = const float*; #define I long long\n"
            "__global__ void k(u n, P __restrict__ x, const I i, bool b, char c, void** p) {}",
            "unsigned long n, const float* x, long long i, bool b, char c, void** p",
        ),
        ("__global__ void k(void) {}", ""),
        (
            "__global__ void k(signed a, long int b, signed short int c, int8_t d, int64_t* e) {}",
            "int a, long b, short c, signed char d, long* e",
        ),
        ("__global__ void k(float x[], int n = 1 < 2) {}", "float* x, int n"),
        (
            "struct S; __global__ void k(unsigned int, const S*, int n) {}",
            "unsigned int, const S*, int n",
        ),
        ("__global__ void k(int b, int a);\n__global__ void k(int a, int b) {}", "int a, int b"),
        ("#define ARGS int a, int b\n__global__ void k(ARGS, int c) {}", "int a, int b, int c"),
        ("#define IN(n) const int* n##_in\n__global__ void k(IN(x)) {}", "const int* x_in"),
        (
            "#define REAL float\n__global__ void k(const REAL* x, REAL a) {}",
            "const float* x, float a",
        ),
        ("#define a b\n__global__ void k(int a) {}", "int b"),
        (  # Only the compiler knows the macros of CUDA's headers.
            "#include <cuda_fp16.h>\n__global__ void k(\n#ifdef __CUDA_FP16_H__\n int right\n"
            "#else\n int wrong\n#endif\n) {}",
            "int right",
        ),
        (
            "#include <cuda_fp16.h>\n#ifdef __CUDA_FP16_H__\n__global__ void k(int a, int b) {}\n"
            "#else\n__global__ void k(int b, int a) {}\n#endif",
            "int a, int b",
        ),
        (
            "#include <cuda_fp16.h>\n#ifdef __CUDA_FP16_H__\n__global__ void k(half h) {}\n#endif",
            "__half h",
        ),
        ("#define T 1\n#define size 2\n__global__ void k(volatile int* flag) {}", "int* flag"),
    ],
)
def test_the_signature_is_the_compilers(source, signature):
    assert declared(jk.Module(source.replace("; #", ";\n#")).k) == signature


def test_struct_layouts_come_from_the_compiler():
    cu = jk.Module(r"""
        #include <cuda_fp16.h>
        struct Empty {};
        struct Base { char tag; int hidden; };
        #pragma pack(push, 1)
        struct Packed { char a; int b; };
        #pragma pack(pop)
        enum class Mode : unsigned char { off, on = 200 };
        #define FIELD(n) short n##_count;
        struct Params : Empty, Base {
          int hidden;
          FIELD(row)
          Packed packed;
          alignas(32) float grid[2][2];
          union { int whole; float real; };
          Mode mode;
          __half h;
          const bool* flags;
          static constexpr int constant = 1;
        };
        __global__ void k(Params p, float* out) {
          float all[] = {float(p.tag), float(p.hidden), float(p.row_count), float(p.packed.b),
                         p.grid[1][0], p.real, float(p.mode), float(p.h), float(p.flags[1])};
          for (int i = 0; i < 9; ++i) out[i] = all[i];
        }""")
    params = {"tag": 1, "hidden": 2, "row_count": 3, "packed": {"b": 4}, "real": 6.0, "h": 8.0}
    params |= {"grid": [[0, 0], [5, 0]], "mode": 200, "flags": np.array([False, True])}
    assert cu.k(1, 1)(params, jk.out((9,))).tolist() == [1, 2, 3, 4, 5, 6, 200, 8, 1]


def test_a_librarys_vectors_are_checked_like_any_struct(tmp_path):
    library = """
        namespace lib {
        template <class T> struct vec2 { union { T x, r; }; union { T y, g; }; };
        struct quat { float w, x, y, z; };
        struct tagged { float x, y; int tag; };
        struct mixed { float x; int y; };
        struct shared : virtual vec2<float> { int z : 3; };
        }"""
    write(tmp_path, {"lib/vec.h": library + LARGE})
    cu = jk.Module(
        """#include <lib/vec.h>
        #ifdef WIDTH
        #define w WIDTH
        #endif
        template <class V> __global__ void second(const V* v, float* out) { *out = v[1].y; }""",
        include_dirs=[tmp_path],
    )

    def second(ctype, array, **macros):
        return cu.define(**macros).second[f"lib::{ctype}"](1, 1)(array, jk.out(1)).item()

    floats = np.arange(8, dtype=np.float32)
    assert second("vec2<float>", floats) == second("vec2<float>", floats, WIDTH=1) == 3
    with pytest.warns(match="holds only float"):
        second("vec2<float>", floats.view(np.int32))
    assert second("quat", floats.view([(lane, "f4") for lane in "xyzw"])) == 5
    tagged = np.array([(1, 2, 3), (4, 5, 6)], [("tag", "i4"), ("x", "f4"), ("y", "f4")])
    assert second("tagged", tagged) == 6
    assert second("mixed", np.arange(4, dtype=np.int32)) == 3  # A warning would be an error.
    assert declared(cu.second["lib::shared"]) == "const lib::shared* v, float* out"


TEMPLATES = jk.Module(r"""
template <class T> __global__ void copy(const T* __restrict__ x, T* y) { *y = *x; }
template <class T> __global__ void fill(T value, int* y) { *y = sizeof(T); }
template <int N, typename T, typename Acc = double, bool Flag = (N > 2)>
__global__ void sizes(T const x[], int* y) { *y = N; y[1] = sizeof(T); y[2] = sizeof(Acc) + Flag; }
template <class Acc = short, int N = sizeof(Acc) * 2, class T = char>
__global__ void gap(const T* x, int* y) { y[0] = N; y[1] = sizeof(T); }
template <class T> struct Base { const T* x; };
template <class U, class V> struct Params : Base<U> { V *y, *z; };
template <class A, class B> __global__ void fields(Params<A, B> p) { *p.z = *p.x; }
template <class... Ts> __global__ void pack(int* y, const Ts*... xs) { *y = (sizeof(Ts) + ...); }
template <class T> __global__ void special(const T* x, int* y) { *y = 0; }
template <> __global__ void special<int>(const int* input, int* y) { *y = 1; }
template __global__ void special<float>(const float*, int*);
""")


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "float8_e4m3fn",
        "float8_e5m2",
        "complex64",
        "complex128",
    ],
)
def test_every_dtype_is_deduced_without_its_header(dtype, x64):
    x = jnp.full(1, 3, dtype)
    y = TEMPLATES.copy(1, 1)(x, jk.out(x))
    assert y.dtype == x.dtype
    assert y.tolist() == x.tolist()


def test_explicit_deduced_and_default_arguments_combine():
    x = np.zeros(1, np.int16)
    assert TEMPLATES.sizes[3](1, 1)(y=jk.out((3,)), x=x).tolist() == [3, 2, 9]
    assert TEMPLATES.sizes[-1, "short"][jnp.float32](1, 1)(x, jk.out((3,))).tolist() == [-1, 2, 4]
    assert TEMPLATES["sizes<1, short>"](1, 1)(x, jk.out((3,))).tolist() == [1, 2, 8]
    assert TEMPLATES.sizes["2 > 1"](1, 1)(x, jk.out((3,))).tolist() == [1, 2, 8]
    assert TEMPLATES.gap(1, 1)(x, jk.out((2,))).tolist() == [4, 2]
    assert declared(TEMPLATES.gap) == "const char* x, int* y"


def test_types_are_deduced_through_fields_packs_and_complex():
    x = np.float32([7.5])
    assert TEMPLATES.fields(1, 1)({"x": x, "z": jk.out((1,), jnp.int16)}).tolist() == [7]
    assert TEMPLATES.pack(1, 1)(jk.out((1,)), x, np.int8([1])).tolist() == [5]
    cu = jk.Module("""#include <cuda/std/complex>
        template <class T>
        __global__ void k(const cuda::std::complex<T>* z, T* y) { *y = abs(*z); }""")
    assert cu.k(1, 1)(np.complex64([3 + 4j]), jk.out((1,))).tolist() == [5]


def test_a_specialisation_is_used_with_its_own_names():
    assert TEMPLATES.special(1, 1)(np.int32([0]), jk.out((1,))).tolist() == [1]
    assert TEMPLATES.special(1, 1)(np.float32([0]), jk.out((1,))).tolist() == [0]
    assert declared(TEMPLATES.special[jnp.int32]) == "const int* input, int* y"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (
            lambda: TEMPLATES.copy(1, 1)(np.float32([1]), jk.out((1,), jnp.float16)),
            "`T` is float32 according to `x`, but float16 according to `y`",
        ),
        (lambda: TEMPLATES.fill(1, 1)(1.0, jk.out((1,))), r"`T`.*never from scalars.*fill\[jnp"),
        (lambda: TEMPLATES.sizes(1, 1)(np.int8([1]), jk.out((3,))), r"nothing gives `N`\. Give"),
        (lambda: TEMPLATES.copy.ptx, "copy<class T> is a template, and nothing gives `T`"),
        (lambda: TEMPLATES.copy[jnp.int8, 1], "takes 1 template arguments, but got 2"),
        (lambda: TEMPLATES.copy[4], "`T` takes a dtype or a C.. type, but got 4"),
        (lambda: TEMPLATES.sizes[jnp.int8], "`N` takes a value, but got the dtype int8"),
        (lambda: NAMED.plain[4], "plain is not a template"),
        (lambda: TEMPLATES.copy[jnp.int4].ptx, "int4 has no C.. type"),
    ],
)
def test_bad_template_arguments_are_explained(use, message):
    with pytest.raises(jk.ArgumentError, match=message):
        use()


CONSTANTS = jk.Module("""
template <class T> struct Traits { static constexpr int kSmem = 256 * sizeof(T); };
enum class Mode : short { low = -3 };
constexpr int square(int n) { return n * n; }
#define HALF 0.5f
__device__ int variable;
int main() { return 0; }
""")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("Traits<double>::kSmem", 2048),
        ("Traits<__half>::kSmem >> 1  // a comment", 256),
        ("Mode::low", -3),
        ("square(12) > 100", True),
        ("HALF", 0.5),
        ("0.1", 0.1),
        ("-INFINITY", float("-inf")),
        ("~0ull", 2**64 - 1),
        ("INT64_MIN", -(2**63)),
        ("std::integral_constant<int, 5>()", 5),
    ],
)
def test_evaluate_gives_a_python_number(expression, value):
    result = CONSTANTS.evaluate(expression)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("expression", "message"),
    [("variable", "constant value"), ("nothing", '"nothing" is undefined'), ('"a"', "number")],
)
def test_evaluate_refuses_what_is_no_constant_number(expression, message):
    with pytest.raises(jk.CompileError, match=f"(?s)Cannot evaluate `{expression}`.*{message}"):
        CONSTANTS.evaluate(expression)


def test_defines_reach_the_compiler_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    defines = {"N": np.int64(-3), "ON": True, "BARE": None, "X": 0.25, "TYPE": jnp.float16}
    defines |= {"TEXT": '"$(touch x); `y` a,b"', "SUM(a, b)": "((a) +\n(b))", "BIG": float("inf")}
    expressions = ["2-N", "ON + BARE", "X", "sizeof(TYPE)", "sizeof(TEXT)", "SUM(1, 2)", "BIG"]
    assert compute(expressions, defines=defines) == [5, 2, 0.25, 2, 20, 3, np.inf]
    assert not list(tmp_path.iterdir())


def test_a_macro_spells_a_python_type_as_ctype_does():
    for kind in bool, int, float, complex:
        module = jk.Module("#include <cuda/std/complex>", defines={"T": kind})
        assert module.evaluate(f"cuda::std::is_same_v<T, {jk.ctype(kind)}>")


@pytest.mark.parametrize("value", [np.floating, np.number, list, [1]])
def test_a_macro_that_is_no_number_dtype_or_text_is_refused(value):
    with pytest.raises(jk.ArgumentError, match="The macro A must be a number"):
        TEMPLATES.define(A=value)


def test_a_define_that_the_source_would_override_is_refused():
    assert compute(["TILE"], "#ifndef TILE\n#define TILE 1\n#endif", defines={"TILE": 2}) == [2]
    with pytest.raises(jk.CompileError, match=r"TILE is given in defines.*#ifndef TILE"):
        compute(["TILE"], "#define TILE 1", defines={"TILE": 2})


def test_short_macro_names_do_not_break_the_headers_that_dtypes_bring():
    assert TEMPLATES.define(a=1, h=2, f=3).copy[jnp.float16].signature[1].type == "__half*"


def test_nvccs_flags_are_translated_or_ignored(tmp_path):
    (tmp_path / "my headers").mkdir()
    (tmp_path / "my headers/first.h").write_text("#define FIRST 4")
    options = ["-O3", "-res-usage", "--expt-relaxed-constexpr", "-Xptxas -O3", "-std=c++14"]
    options += [
        "-gencode",
        "arch=compute_70,code=sm_70",
        "-Xcompiler",
        "-fPIC",
        "-lcublas",
        "-DA=1",
    ]
    options += [
        "-D B=2 -DGONE -UGONE",
        "-DC=1 + 2",
        f"-I{tmp_path}/my headers",
        "-include",
        "first.h",
    ]
    options += ["--ptxas-options=-v,-O2", "--threads", "4", "-rdc=true", "-Xcompiler=-Wall -O2"]
    before = "#ifdef GONE\n#error\n#endif"
    assert compute(["A", "B", "C", "FIRST"], before, options=options) == [1, 2, 3, 4]


def test_flags_that_change_the_code_take_effect():
    source = "__global__ void k(float* x) { x[0] = sinf(x[0]) * x[1] + x[2]; }"
    with jk.options(arch="sm_90a"):
        fast = jk.Module(source, options="--use_fast_math -Xptxas -v --maxrregcount 32").k
        assert "sin.approx" in fast.ptx
        assert "registers" in fast.log
        assert "mul.rn" in jk.Module(source, options=["-fmad=false"]).k.ptx
    assert compute(["__cplusplus / 100"], options=["-std=c++20"]) == [2020]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--use_fast_mat", "'--use_fast_mat' is not one of.*Did you mean -use_fast_math"),
        ("-lineinf", "Did you mean -lineinfo"),
        ("O3", "'O3' is not one of"),
        ("-maxrregcount", "takes a value"),
        ("-std=c++99", "c..99|--std"),
    ],
)
def test_an_unknown_flag_is_an_error(option, message):
    with pytest.raises(jk.CompileError, match=message):
        compute(["1"], options=[option])


@pytest.mark.parametrize(
    ("body", "target"),
    [
        ("__threadfence_cluster();", "sm_90a"),
        ("__isCtaShared(x);", "sm_90a"),
        ("lib::newest();", "sm_100a"),
        ("\n#if !LIB_IS_NEW\n#error too old\n#endif\n", "sm_90a"),
        ("__syncthread();", None),
        ("lib::newets();", None),
    ],
)
def test_a_newer_target_is_named_only_where_it_helps(body, target, tmp_path):
    library = """
        #if __CUDA_ARCH__ >= 900
        #define LIB_IS_NEW 1
        #endif
        namespace lib {
        #if __CUDA_ARCH__ >= 1000
        __device__ void newest() {}
        #endif
        }"""
    write(tmp_path, {"lib/arch.h": library + LARGE})
    text = f"#include <lib/arch.h>\n__global__ void k(int* x) {{ {body} }}"
    with jk.options(arch="compute_80"), pytest.raises(jk.CompileError) as error:
        jk.Module(text, include_dirs=[tmp_path]).k.ptx  # noqa: B018
    assert re.findall(r"It compiles for (\w+)", str(error.value)) == ([target] if target else [])


def test_a_failed_assertion_shows_the_call_that_led_to_it():
    cu = jk.Module("""template <int N> __device__ void f() { static_assert(N < 2); }
        __global__ void k() { f<3>(); }""")
    with pytest.raises(jk.CompileError, match=r"(?s)static assertion.*N=3.* at .*line 2"):
        cu.k.ptx  # noqa: B018


def test_threads_compile_side_by_side():
    def work(n):
        with jk.options(arch="sm_90a"):
            return CONSTANTS.define(N=n).evaluate("square(N)"), TEMPLATES.sizes[n % 2, "int"].cubin

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        squares, cubins = zip(*pool.map(work, range(8)), strict=True)
    assert squares == tuple(n * n for n in range(8))
    assert len(set(cubins)) == 2
