"""The derived derivatives of `jk.elementwise` are right, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_ops import assert_trees_close, launches
from scipy import special
from support import normal

import jaxkern as jk

cu = jk.Module(r"""
#include <algorithm>
#include <cmath>
#include <limits>

template <class T> __device__ T kepler(T mean, T e) {
  T angle = mean;
  for (int i = 0; i < 30; ++i) {
    T step = (angle - e * sin(angle) - mean) / (1 - e * cos(angle));
    angle -= step;
    if (fabs(step) < 1e-6) break;
  }
  return angle;
}

template <class T> struct Pair { T low, high; };
template <class T> __device__ Pair<T> sorted(T a, T b) {
  return a < b ? Pair<T>{a, b} : Pair<T>{b, a};
}
template <class T> __device__ void accumulate(T* sum, const T& term) { *sum += term; }
namespace own { template <class T> __device__ T log1p(T x) { return 5 * x; } }
template <class T> __device__ T winding(T x, T y, int n) {
  constexpr T half = T(0.5);
  const T coefficients[] = {1, 2.5f, -0.25};
  auto [low, high] = sorted(x, y);
  int whole = floor(x);
  T sum{}, sine, cosine;
  for (int i = 0; i < int(sizeof(coefficients) / sizeof(T)); ++i) sum = sum * low + coefficients[i];
  accumulate<T>(&sum, high > 0 ? high : 0.1 * high);
  sincos(x, &sine, &cosine);
  sum *= 2, sum /= 2.0f, sum -= 1u, ++sum;
  sum += [&](auto t) { return t * n; }(sine) - static_cast<int>(y) + whole + half / (2 + cosine);
  sum += std::max(x, T(0)) + std::clamp(y, -half, half) + own::log1p(x);
  return sum + y * std::numeric_limits<T>::epsilon() * (1 << 23);
}

template <class T> __device__ T product(T x, T y) { return 2 * x * y; }
template <class T> __device__ T scaled(T x, float gain) { return gain * x; }
template <class T> __device__ int rounded(T x) { return lrintf(x); }
template <class T> __device__ T cancels(T x) { return ((1.0 + x) - 1.0) * x; }

__device__ float plain_square(float x) { return x * x; }
template <class T> __device__ T softplus(T x) { return log1p(exp(x)); }
template <class T> __device__ T rough(T x) {
  return __int_as_float(0x5f3759df - (__float_as_int(x) >> 1));
}
""")
kepler, product = jk.elementwise(cu.kepler), jk.elementwise(cu.product)


def slopes(op, *args):
    """The derivative of each element in each float argument."""
    floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jax.jit(jax.grad(lambda *args: op(*args).sum(), floats))(*args)


def cases(expressions, helpers=""):
    """An op of `x`, `y` and the index of one of the expressions."""
    lines = "".join(f"case {i}: return {text};\n" for i, text in enumerate(expressions))
    head = f"{helpers}\ntemplate <class T> __device__ T f(T x, T y, int i)"
    return jk.elementwise(jk.Module(f"{head} {{ switch (i) {{ {lines} }} return 0; }}").f)


def test_newtons_method_has_the_implicit_derivative_in_both_modes():
    mean, e = 3 * normal(6), np.linspace(0, 0.8, 6, dtype=np.float32)
    angle = np.asarray(kepler(mean, e))
    assert_allclose(angle - e * np.sin(angle), mean, atol=1e-5)
    along_mean = 1 / (1 - e * np.cos(angle))
    expected = along_mean, along_mean * np.sin(angle)
    assert_trees_close(slopes(kepler, mean, e), expected)
    assert_trees_close(jax.jacfwd(kepler, (0, 1))(mean, e), tuple(map(np.diag, expected)))
    assert launches(lambda *args: slopes(kepler, *args), mean, e) == 1
    kepler.check(mean, e)


def test_helpers_structs_branches_and_mixed_literals_carry_derivatives():
    def plain(x, y, n):
        low, high = jnp.minimum(x, y), jnp.maximum(x, y)
        total = (low + 2.5) * low - 0.25 + jnp.where(high > 0, high, 0.1 * high)
        total += jnp.sin(x) * n - jnp.trunc(y) + jnp.floor(x) + 0.5 / (2 + jnp.cos(x))
        return total + jnp.maximum(x, 0) + jnp.clip(y, -0.5, 0.5) + 5 * x + y

    args = normal(16), normal(16, seed=1), np.arange(16, dtype=np.int32)
    winding = jk.elementwise(cu.winding)
    assert_trees_close(winding(*args), jax.jit(plain)(*args))
    assert_trees_close(slopes(winding, *args), slopes(plain, *args))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_cotangents_are_summed_over_broadcast_axes_in_each_dtype(dtype):
    args = jnp.arange(3, dtype=dtype)[:, None], jnp.arange(4, dtype=dtype)
    assert jax.grad(product, 1)(args[1][3], 0.5) == 6
    assert_trees_close(slopes(product, *args), slopes(lambda x, y: 2 * x * y, *args), 0)


def test_derivatives_compose_with_vmap_scan_and_checkpoint():
    def run(f):
        def loss(x, w):
            return jax.lax.scan(lambda c, _: (jax.checkpoint(f)(c, w), None), x, length=2)[0].sum()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))(normal(2, 3), 0.5)

    assert_trees_close(run(product), run(lambda x, y: 2 * x * y))


def test_the_value_under_grad_keeps_the_precision_of_double_literals():
    value, _ = jax.value_and_grad(jk.elementwise(cu.cancels))(1e-8)
    assert_allclose(value, 1e-16, rtol=1e-6)


UNARY = {
    name: getattr(np, name)
    for name in [
        "sqrt",
        "cbrt",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "fabs",
        "floor",
        "ceil",
        "trunc",
        "rint",
    ]
}
UNARY |= {
    name: getattr(special, name)
    for name in ["erf", "erfc", "erfcx", "erfinv", "erfcinv", "exp10", "j0", "j1", "y0", "y1"]
}
UNARY |= {f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "tanh"]}
UNARY |= {
    "rsqrt": lambda x: x**-0.5,
    "rcbrt": lambda x: x ** (-1 / 3),
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "lgamma": special.gammaln,
    "tgamma": special.gamma,
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
}
MATH = {f"{name}@(x)": lambda x, y, f=f: f(x) for name, f in UNARY.items()} | {
    "acosh@(y)": lambda x, y: np.arccosh(y),
    "lgamma@(-y)": lambda x, y: special.gammaln(-y),
    "erfcx@(9 * y)": lambda x, y: special.erfcx(9 * y),
    "pow@(x, y)": np.power,
    "pow@(2, y)": lambda x, y: 2**y,
    "atan2@(x, y)": np.arctan2,
    "hypot@(x, y)": np.hypot,
    "rhypot@(x, y)": lambda x, y: 1 / np.hypot(x, y),
    "fmod@(y, x)": lambda x, y: np.fmod(y, x),
    "remainder@(y, x)": lambda x, y: y - x * np.round(y / x),
    "copysign@(x, -y)": lambda x, y: -x,
    "fdim@(y, x)": lambda x, y: y - x,
    "fmin@(x, y) + 2 * fmax@(x, y)": lambda x, y: x + 2 * y,
    "fma@(x, y, x)": lambda x, y: x * y + x,
    "norm3d@(x, y, x)": lambda x, y: np.sqrt(2 * x * x + y * y),
    "rnorm3d@(x, y, x)": lambda x, y: (2 * x * x + y * y) ** -0.5,
    "norm4d@(x, 1, y, x) + rnorm4d@(x, y, 0, 0)": lambda x, y: (
        np.sqrt(2 * x * x + 1 + y * y) + 1 / np.hypot(x, y)
    ),
    "ldexp@(x, 3) + scalbn@(y, -1)": lambda x, y: 8 * x + y / 2,
    "jn@(2, y) + yn@(2, y)": lambda x, y: special.jv(2, y) + special.yv(2, y),
}
SPELLINGS = {
    "std::sin(x) + ::cos(y) + std::pow(x, y)": lambda x, y: np.sin(x) + np.cos(y) + x**y,
    "exp(x) * abs(-y) + min(x, y) * max(x, y)": lambda x, y: np.exp(x) * y + x * y,
    "__expf(x) + __exp10f(y)": lambda x, y: np.exp(x) + 10**y,
    "__logf(x) + __log2f(y) + __log10f(y)": lambda x, y: np.log(x) + np.log2(y) + np.log10(y),
    "__sinf(x) + __cosf(y) + __tanf(x)": lambda x, y: np.sin(x) + np.cos(y) + np.tan(x),
    "__powf(x, y) + __fdividef(x, y)": lambda x, y: x**y + x / y,
    "__saturatef(x) + __saturatef(y)": lambda x, y: x + 1,
    "__frcp_rn(x) + __fsqrt_rn(y) + __frsqrt_rn(y)": lambda x, y: 1 / x + y**0.5 + y**-0.5,
    "__fmaf_rn(x, y, __fmul_rn(x, __fadd_rn(x, y)))": lambda x, y: x * y + x * (x + y),
    "isnan(x) || !isfinite(y) || signbit(x) ? x : y": lambda x, y: y,
}


@pytest.mark.parametrize(
    ("dtype", "suffix", "tolerance"), [(np.float32, "f", 2e-5), (np.float64, "", 1e-8)]
)
def test_cudas_math_functions_have_the_derivatives_of_scipys(dtype, suffix, tolerance, x64):
    functions = MATH | (SPELLINGS if suffix else {})
    op = cases(text.replace("@", suffix) for text in functions)
    x, y, h = 0.375, 1.625, 1e-5
    args = (np.full(len(functions), value, dtype) for value in (x, y))
    found = np.transpose(slopes(op, *args, np.arange(len(functions), dtype=np.int32)))
    for (text, f), slope in zip(functions.items(), found, strict=True):
        expected = np.array([f(x + h, y) - f(x - h, y), f(x, y + h) - f(x, y - h)]) / (2 * h)
        assert_allclose(slope, expected, rtol=tolerance, atol=tolerance / 10, err_msg=text)


@pytest.mark.parametrize("repeats", [1, 3457], ids=["few", "many, which take plain products first"])
def test_slopes_at_the_edges_are_finite_where_the_true_ones_are(repeats):
    edges = [
        ("pow(x, y)", 0, 2, [0, 0]),
        ("pow(x, y)", 0, 1, [1, 0]),
        ("pow(x, y)", 0, 0, [0, 0]),
        ("pow(x, T(2)) + powf(y, 3)", -3, -1, [-6, 3]),
        ("sqrt(x) + y", 0, 1, [np.inf, 1]),
        ("sqrt(fmax(x, T(0))) + fmax(sqrt(y), T(1))", -1, 0, [0, 0]),
        ("x * T(2) + y", np.inf, 1, [2, 1]),
        ("1 / (1 + exp(-x))", -200, 0, [0, 0]),
        ("__fdividef(x, y)", 1, np.inf, [0, 0]),
        ("__logf(x) + y", 0, 1, [np.inf, 1]),
        ("hypot(x, y)", 0, 0, [0, 0]),
        ("fabs(x) + fmax(y, T(0))", 0, 0, [1, 0.5]),
        ("fmin(x, y)", np.nan, 1, [0, 1]),
        ("cos(sqrt(x))", 0, 0, [np.nan, 0]),  # It is -0.5, which no chain rule finds.
        ("sqrt(x) * sqrt(x)", 0, 0, [np.nan, 0]),
        ("exp(-sqrt(x * x + y * y))", 0, 0, [0, 0]),
        ("x * tanh(log1p(exp(x)))", 100, 0, [1, 0]),
        ("tanh(log1p(exp(2 * x)))", 44.25, 0, [0, 0]),
        ("pow(sqrt(x), y) + __saturatef(sqrt(x) - 1)", 0, 0, [0, 0]),
    ]
    texts, x, y, expected = zip(*edges, strict=True)
    args = np.float32(x), np.float32(y), np.arange(len(x), dtype=np.int32)
    found = slopes(cases(texts), *(np.tile(each, repeats) for each in args))
    assert_allclose(np.transpose(found), np.tile(expected, (repeats, 1)), rtol=1e-6)


def test_a_zero_tangent_or_cotangent_ignores_an_infinite_slope():
    op, zero, one = cases(["sqrt(x) + y"]), np.float32(0), np.float32(1)
    assert jax.jvp(lambda x, y: op(x, y, 0), (zero, one), (zero, one))[1] == 1
    assert jax.grad(lambda x, y: jnp.where(x > 0, op(x, y, 0), y), (0, 1))(zero, one) == (0, 1)


def test_an_integer_result_has_a_zero_derivative():
    rounded = jk.elementwise(cu.rounded)
    assert jax.grad(lambda x: x * rounded(x))(2.75) == 3


def test_the_slope_comes_from_the_code_that_gives_the_value():
    helpers = """
    __device__ float plain(float x) { return x; }
    __device__ float peek(const void* p) { return *(const float*)p; }
    template <class, class> constexpr bool same = false;
    template <class T> constexpr bool same<T, T> = true;
    template <class T> __device__ T special(T x) { return 1; }
    template <> __device__ float special<float>(float x) { return x; }
    struct Member {
      __device__ float operator()(float x) { return x; }
      template <class T> __device__ T operator()(T x) { return 1; }
    };"""
    factors = ["plain(x)", "double(x)", "peek(&x)", "special(x)", "Member{}(x)"]
    factors += ["(sizeof(T) == 4 ? x : 1)", "(same<T, float> ? x : 1)"]
    op, x = cases([f"x * {each}" for each in factors], helpers), np.full(7, 3, np.float32)
    assert_array_equal(slopes(op, x, x, np.arange(7, dtype=np.int32))[0], 2 * x)


def test_recursion_virtual_functions_and_pointers_to_functions_carry_derivatives():
    helpers = """
    template <class T> __device__ T power(T x, int n) { return n ? x * power(x, n - 1) : T(1); }
    template <class T> __device__ T chebyshev(T x, int n) {
      return n < 2 ? (n ? x : T(1)) : 2 * x * chebyshev(x, n - 1) - chebyshev(x, n - 2);
    }
    template <class T> __device__ T odd(const T& x, int n);
    template <class T> __device__ T even(const T& x, int n) {
      return n ? sin(odd(x * 2, n - 1)) : x;
    }
    template <class T> __device__ T odd(const T& x, int n) {
      T sum = 0;
      for (int k = 0; k < n; ++k) sum += x * even(x, k);
      return sum;
    }
    template <class T> struct Shape { __device__ virtual T area() const = 0; };
    template <class T> struct Square : Shape<T> {
      T side;
      __device__ Square(T side) : side(side) {}
      __device__ T area() const override { return side * side; }
    };
    template <class T> struct Strip : Square<T> {
      using Square<T>::Square;
      __device__ T area() const override { return 5 * this->side; }
    };
    template <class T> __device__ T area(T x, bool is_square) {
      Square<T> square(x);
      Strip<T> strip(x);
      return (is_square ? static_cast<const Shape<T>*>(&square) : &strip)->area();
    }
    template <class T> __device__ T cube(T x) { return x * x * x; }
    template <class T> __device__ T twice(T x) { return 2 * x; }
    template <class T> __device__ T pick(T x, int k) {
      T (*table[])(T) = {cube<T>, twice<T>};
      return table[k](x);
    }"""

    def even(x, n):
        return jnp.sin(odd(2 * x, n - 1)) if n else x

    def odd(x, n):
        return sum(x * even(x, k) for k in range(n))

    twins = {
        "power(x + 0.25f, int(50 * y))": lambda x: (x + 0.25) ** 100,
        "chebyshev(x, int(3 * y))": lambda x: jnp.cos(6 * jnp.arccos(x)),
        "even(x, int(2 * y)) + odd(x, int(y))": lambda x: even(x, 4) + odd(x, 2),
        "area(x, y > 0) + 3 * area(x, y < 0)": lambda x: x * x + 15 * x,
        "pick(x, y < 0) * pick(x, y > 0)": lambda x: 2 * x**4,
    }
    args = np.full(5, 0.75, np.float32), np.full(5, 2, np.float32), np.arange(5, dtype=np.int32)
    expected = [jax.jit(jax.grad(twin))(0.75) for twin in twins.values()]
    assert_allclose(slopes(cases(twins, helpers), *args)[0], expected, rtol=1e-4)


def test_parameters_of_fixed_types_have_derivatives():
    assert jax.grad(jk.elementwise(cu.plain_square))(3.0) == 6
    assert jax.grad(jk.elementwise(cu.scaled), (0, 1))(2.0, 3.0) == (3, 2)


def test_a_scalar_has_a_derivative_without_jit():
    with jax.disable_jit():
        assert jax.grad(lambda x: product(x, x))(3.0) == 12


def test_complex_functions_have_the_derivatives_of_jaxs():
    source = """#include <cuda/std/complex>
    using C = cuda::std::complex<float>;
    __device__ C f(C z, float a) { return a * z * z + conj(z); }"""
    op, args = jk.elementwise(jk.Module(source).f), (normal(3) + 1j * normal(3, seed=1), normal(3))

    def both_modes(f):
        return jax.jit(lambda *xs: (jax.jvp(f, xs, xs), jax.vjp(f, *xs)[1](xs[0])))(*args)

    assert_trees_close(both_modes(op), both_modes(lambda z, a: a * z * z + z.conj()))


def test_higher_derivatives_work_in_every_order_of_modes():
    def implicit(mean, e):
        angle = mean
        for _ in range(6):
            angle -= (angle - e * jnp.sin(angle) - mean) / (1 - e * jnp.cos(angle))
        return angle

    def second(f, outer, inner):
        return jax.jit(outer(inner(lambda *xs: (f(*xs) ** 2).sum(), (0, 1)), (0, 1)))

    args = normal(3), np.float32(0.3)
    expected = second(implicit, jax.jacfwd, jax.jacrev)(*args)
    for modes in [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacrev), (jax.jacrev, jax.jacfwd)]:
        assert_trees_close(second(kepler, *modes)(*args), expected, 1e-4)
    third = [
        jax.grad(jax.grad(jax.grad(f))) for f in (jk.elementwise(cu.softplus), jax.nn.softplus)
    ]
    assert_allclose(jax.jit(third[0])(0.5), jax.jit(third[1])(0.5), rtol=1e-5)


def test_what_has_no_derivative_is_refused_when_tracing_with_its_line():
    rough = jk.elementwise(cu.rough)
    assert_allclose(rough(4.0), 0.5, rtol=0.05)
    message = r"elementwise\(rough\) cannot be diff.*\n.*line \d+ \|.*0x5f3759df.*\n.*integer arith"
    with pytest.raises(jk.Error, match=message):
        jax.eval_shape(jax.grad(rough), 4.0)
    rough.defjvp(lambda xs, ts: (rough(*xs), -0.5 * xs[0] ** -1.5 * ts[0]))
    assert jax.grad(rough)(4.0) == -1 / 16
