"""What the compiler knows of a struct's members holds: defaults, enums and the type of numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkern as jk

cu = jk.Module(r"""
struct Base { short level = 3; };
struct Inner { float gain = 2; int count; };
struct Built { double scale; int unset; __device__ Built() : scale(0.5) {} };
struct OnHost { int n; OnHost() { n = 9; } };
struct Settings : Base {
  Inner inner, other = {7, 8}, many[2];
  Built built;
  OnHost host;
  unsigned flag : 3, bit : 1;
  union { int whole = -4; float real; };
  const float* x = nullptr;
};
__global__ void defaults(Settings s, float* y) {
  y[0] = s.level, y[1] = s.inner.gain * s.inner.count, y[2] = s.other.gain, y[3] = s.many[1].gain;
  y[4] = s.built.scale, y[5] = s.built.unset, y[6] = s.host.n, y[7] = s.whole, y[8] = s.flag;
}
struct Functor { float gain = 2; int n; __device__ Functor(int n) : n(n) {} };
__global__ void functor(Functor f, float* y) { *y = f.gain * f.n; }

enum class Small : signed char { a, b };
enum class Flags : unsigned { none };
enum class Huge : unsigned long long { all = ~0ull };
enum class Switch : bool { off, on };
enum Plain { p0, p1, p2, p3 };
struct Held { const Small small[2]; };
struct Modes : Held { Flags flags; struct { Huge huge; } in; Switch on; Plain two : 2; };
__global__ void modes(Modes m, int* y) {
  y[0] = int(m.small[1]), y[1] = unsigned(m.flags) >> 28, y[2] = m.in.huge == Huge::all;
  y[3] = int(m.on), y[4] = m.two;
}

struct Point { float x, y, z; __device__ Point() {} };
struct Ray : Point { float2 d; float t[2][2]; };
struct Mixed { float x; int n; };
struct Holder { const Point* p; };
__constant__ Point origins[2];
__global__ void points(const Point* p, Ray* r, const Mixed* m, Holder h, float* y) {
  if (r) r->t[0][0] = r->d.x;
  *y = (p ? p[1].z : 0) + (m ? m->n : 0) + (h.p ? h.p->x : 0) + origins[1].x;
}
__global__ void alone(const Point (*p)[2], float* y) { *y = p[0][1].x; }
""")


def test_omitted_fields_are_as_cpp_initialises_them():
    y = cu.defaults(1, 1)({"inner": {"count": 3}}, jk.out(9))
    assert y.tolist() == [3, 6, 7, 2, 0.5, 0, 9, -4, 0]
    y = cu.defaults(1, 1)({"level": 0, "whole": 0, "flag": 5, "many": [{}, {"gain": 0}]}, jk.out(9))
    assert y.tolist() == [0, 0, 7, 0, 0.5, 0, 9, 0, 5]


def test_defaults_that_cannot_be_evaluated_warn_until_every_field_is_given():
    with pytest.warns(UserWarning, match="leaves out `gain`"):
        assert cu.functor(1, 1)({"n": 3}, jk.out(())) == 0
    assert cu.functor(1, 1)({"gain": 2, "n": 3}, jk.out(())) == 6


def test_a_constructor_that_was_dropped_as_host_code_warns():
    cu = jk.Module("""struct S { int a, b; __host__ S() : a(1), b(2) {} };
        __global__ void k(S s, int* y) { *y = s.a; }""")
    with pytest.warns(UserWarning, match="leaves out `b`"):
        assert cu.k(1, 1)({"a": 5}, jk.out(())) == 5


def test_a_callback_gets_default_initialisers_too():
    source = """struct Ramp { float slope = 2, start; };
        __device__ float ramp(size_t i, Ramp r) { return r.start + r.slope * i; }"""
    y = jk.fft.rfft(jk.fft.Load(jk.Module(source).ramp, {"start": 1}, shape=4))
    np.testing.assert_allclose(y, np.fft.rfft([1, 3, 5, 7]), atol=1e-5)


def test_an_enum_field_has_the_range_of_its_underlying_type():
    given = {"small": (0, -128), "flags": 2**32 - 1, "in": {"huge": 2**64 - 1}, "on": 1, "two": 3}
    assert cu.modes(1, 1)(given, jk.out(5)).tolist() == [-128, 15, 1, 1, 3]
    for bad in ({"small": (0, 200)}, {"flags": -1}, {"on": 2}, {"two": 4}):
        with pytest.raises(jk.ArgumentError, match="does not fit"):
            cu.modes(1, 1)(bad, jk.out(5))


def points(p=None, r=None, m=None, h=None, origins=None):
    origins = np.zeros(6, "f") if origins is None else origins
    return cu.points(1, 1, symbols={"origins": origins})(p, r, m, {"p": h}, jk.out(()))


def test_a_struct_of_one_type_takes_that_type_or_bytes():
    x = np.arange(6, dtype="f")
    assert points(x, m=np.int32([0, 10]), h=x, origins=x.view(np.uint8)) == 18


@pytest.mark.parametrize(
    "given",
    [
        {"p": np.ones(6, "i")},
        {"p": np.ones(4, "f")},
        {"r": jk.out(20, jnp.float16)},
        {"h": np.ones(3, "i")},
        {"origins": np.ones(3)},
    ],
)
def test_a_struct_of_one_type_warns_of_an_array_that_it_would_misread(given):
    with pytest.warns(UserWarning, match="(Point|Ray).*holds only float"):
        jax.eval_shape(lambda: points(**given))


def test_so_does_a_kernel_that_takes_no_struct_by_value():
    with pytest.warns(UserWarning, match="holds only float, but got int32"):
        assert_array_equal(cu.alone(1, 1)(np.zeros(6, "i"), jk.out(())), 0)


def test_nested_unions_do_not_take_exponential_time():
    depth = 30
    levels = "".join(f"union U{i + 1} {{ U{i} a, b; }};" for i in range(depth))
    kernel = f"__global__ void k(U{depth} u, int* y) {{ *y = u{'.a' * depth}.n; }}"
    value = {"n": 7}
    for _ in range(depth):
        value = {"b": value}
    assert jk.Module(f"union U0 {{ int n; }}; {levels} {kernel}").k(1, 1)(value, jk.out(())) == 7
