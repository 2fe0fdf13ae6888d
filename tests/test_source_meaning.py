"""Sources that would compile with another meaning if jaxkern misread them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from source_support import compute, values

import jaxkern as jk

HOST = "#include <vector>\nint main() {}\n"
VARIABLE = "template <class T> constexpr int v = 1;\n"
CLASS = "namespace n { template <class T> struct S { static constexpr int v = 1; }; }\n"


def run(kernel, *args, count=1):
    return np.asarray(kernel(1, 1)(*args, jk.out((count,), fill=0))).tolist()


@pytest.mark.parametrize(
    ("text", "use"),
    [
        (VARIABLE + "template <> constexpr int v<float> = oops;", "v<float>"),
        (VARIABLE + "template <class T> constexpr int v<T*> = std::oops;", "v<float*>"),
        (
            VARIABLE + "const int oops = std::no;\ntemplate <> constexpr int v<int> = oops;",
            "v<int>",
        ),
        (
            CLASS + "template <> struct n::S<int> { static constexpr int v = oops; };",
            "n::S<int>::v",
        ),
        (CLASS + "namespace n { template <> struct alignas(8) S<int> : oops {}; }", "n::S<int>::v"),
    ],
)
def test_a_faulty_specialisation_does_not_give_way_to_the_primary_template(text, use):
    with pytest.raises(jk.CompileError, match="oops"):
        compute([use], HOST + text)


def test_a_specialisation_for_a_host_type_is_dropped():
    text = (
        "#include <torch/extension.h>\n" + VARIABLE + "template <> constexpr int v<at::Tensor> = 2;"
    )
    assert compute(["v<float>"], text) == [1]


def test_macros_that_print_alike_give_different_modules():
    cu = jk.Module("")
    for value in (0.1234567891, 0.1234567892):
        assert cu.define(A=np.array(value)).evaluate("A") == value


def test_disabling_warnings_does_not_hide_an_overridden_macro():
    with pytest.raises(jk.CompileError, match="the source defines it again"):
        compute(["A"], "#define A 1", defines={"A": 2}, options=["-w"])
    source = "__global__ void k() { int unused; }"
    assert "unused" in jk.Module(source).k.log
    assert jk.Module(source, options=["-w"]).k.log == ""


def test_macros_come_from_all_the_places_that_nvcc_takes_them_from():
    options = ["-DA=1,B=2", "-Xcompiler", "-fPIC,-DC=3", "-DF(x,y)=x*y", "-DTYPES=char,int"]
    text = "template <class T, class U> constexpr int second = sizeof(U);"
    uses = ["A", "B", "C", "F(2, 3)", "second<TYPES>"]
    assert compute(uses, text, options=options) == [1, 2, 3, 6, 4]


def test_a_comment_in_a_macro_ends_with_its_line():
    defines = {"A": "1 // one\n+ 2 /* // */", "B": 'sizeof("//")'}
    assert compute(["A", "B"], defines=defines) == [3, 3]


def test_defaults_before_a_deduced_type_mean_what_they_do_in_the_template():
    cu = jk.Module("""
        constexpr int K = 100;
        namespace n {
        constexpr int K = 4;
        enum class Mode { a, b };
        namespace detail { struct Op { static constexpr int A = 7; }; }
        template <int A, int B = A * K, Mode M = Mode::b, int C = detail::Op::A, class T = float>
        __global__ void k(const T* x, int* out) { out[0] = B, out[1] = int(M), out[2] = C; }
        }""")
    assert run(cu.k["1 + 2"], jnp.ones(1), count=3) == [12, 1, 7]


def test_types_are_deduced_through_alias_templates():
    cu = jk.Module("""
        template <class U> using In = const U* __restrict__;
        template <class U> using Same = U;
        template <class U> struct Wide { using type = float; };
        template <class U> using Acc = typename Wide<U>::type;
        template <class S, class T>
        __global__ void k(In<S> x, const Same<T>* y, const Acc<T>* z, int* out) {
          *out = 10 * sizeof(S) + sizeof(T);
        }""")
    assert run(cu.k, jnp.ones(1, jnp.int16), jnp.ones(1, jnp.int8), jnp.ones(1)) == [21]


def test_structs_with_the_names_of_cuda_types_keep_their_own_layout():
    cu = jk.Module("""
        namespace m {
        struct alignas(16) float3 { float x, y, z; };
        struct int2 { int y, x; };
        struct float2 { float x, y; };
        }
        struct float16 { float v[16]; };
        struct Half { float x, y; };
        struct P { m::float3 a; m::int2 b; Half c; };
        __global__ void k(P p, m::float2 q, const float16* r, float* out) {
          out[0] = p.a.z, out[1] = p.b.x, out[2] = p.c.y, out[3] = q.y, out[4] = r->v[15];
        }""")
    p = {"a": {"z": 1}, "b": {"x": 2}, "c": {"y": 3}}
    assert run(cu.k, p, {"y": 4}, jnp.arange(16.0), count=5) == [1, 2, 3, 4, 15]


def test_a_field_that_two_bases_have_is_refused():
    cu = jk.Module("""
        struct A { int n; };
        struct B { int n; };
        struct P : A, B, float2 {};
        __global__ void k(P p, float* out) { *out = p.y + p.B::n; }""")
    assert run(cu.k, {"y": 2}) == [2]
    with pytest.raises(jk.ArgumentError, match="no field `n`"):
        run(cu.k, {"n": 1})


def test_narrow_enum_fields_take_all_their_values():
    cu = jk.Module("""
        enum class Flags : unsigned char { a = 1 };
        enum class Side : signed char { left = -1 };
        struct P { Flags flags; Side side; };
        __global__ void k(P p, int* out) { *out = int(p.flags) * int(p.side); }""")
    assert run(cu.k, {"flags": 200, "side": -1}) == [-200]


def test_declarations_may_be_in_an_anonymous_namespace():
    ptx = jk.Module("namespace { __global__ void k(float* out) { *out = 3; } }").k.ptx
    assert values(jk.load(ptx, declarations="namespace { __global__ void k(float*); }").k) == [3]


def test_conditions_on_the_platform_hold_as_under_nvcc():
    text = """
        #if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ || __SIZEOF_POINTER__ != 8 || !__LP64__
        __device__ int native() { return 0; }
        #else
        __device__ int native() { return 1; }
        #endif"""
    assert compute(["native()"], text) == [1]


@pytest.mark.parametrize(("launcher", "chosen"), [("", 2), ("void f() { AT_DISPATCH_ALL(); }", 1)])
def test_an_extension_gets_the_half_type_that_it_would_launch_with(launcher, chosen):
    source = """
        #include <torch/extension.h>
        template <class T> __global__ void k(const T* x, int* out) { *out = 1; }
        template <> __global__ void k<__half>(const __half* x, int* out) { *out = 2; }
        """
    assert run(jk.Module(source + launcher).k, jnp.ones(1, jnp.float16)) == [chosen]


def test_python_float_and_int_as_macros_are_the_types_of_those_names():
    assert jk.Module("").define(F=float, I=int).evaluate("sizeof(F) + sizeof(I)") == 8


def test_a_traced_macro_is_refused_with_the_fix():
    with pytest.raises(jk.ArgumentError, match=r"macro A must be known.*static_argnames"):
        jax.jit(lambda a: jk.Module("").define(A=a))(1)
