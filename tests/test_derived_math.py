"""Each of CUDA's math functions has its true slopes, judged by differences of SciPy's values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derived_support import assert_close, jit
from scipy import special

import jaxkern as jk

ANY = [-2.3, -0.7, 0.2, 0.85, 1.7, 3.4]
POSITIVE = [0.15, 0.6, 0.9, 1.3, 2.7, 9.2]
SMALL = [-0.85, -0.4, -0.1, 0.2, 0.55, 0.8]
SHARE = [0.1, 0.25, 0.45, 0.6, 0.75, 0.9]
SECOND = [1.4, -0.45, 0.9, -1.9, 0.37, 2.1]  # The values of `y`.


def of_x(points, **functions):
    return {f"{name}$(x)": (lambda x, y, f=f: f(x), points) for name, f in functions.items()}


def of_both(points, functions):
    return {text: (f, points) for text, f in functions.items()}


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def remainder(x, y):
    return x - np.rint(x / y) * y


# An expression, in which `$` is the `f` of a float function, with its value and the values of `x`.
ELEMENTARY = {
    **of_x(ANY, **named(np, "sin cos tan atan sinh cosh tanh asinh exp exp2 expm1 cbrt fabs")),
    **of_x(ANY, **named(np, "floor ceil trunc rint round"), nearbyint=np.rint),
    **of_x(ANY, exp10=special.exp10, rcbrt=lambda x: 1 / np.cbrt(x)),
    **of_x(ANY, sinpi=lambda x: np.sin(np.pi * x), cospi=lambda x: np.cos(np.pi * x)),
    **of_x(ANY, logb=lambda x: np.floor(np.log2(abs(x)))),
    **of_x(POSITIVE, **named(np, "log log2 log10 log1p sqrt"), rsqrt=lambda x: x**-0.5),
    **of_x(SMALL, **named(np, "asin acos atanh")),
    **of_both(POSITIVE, {"acosh$(x + 1)": lambda x, y: np.acosh(x + 1), "pow$(x, y)": np.power}),
    **of_both(
        ANY,
        {
            "x / y": np.divide,
            "atan2$(x, y)": np.atan2,
            "hypot$(x, y)": np.hypot,
            "rhypot$(x, y)": lambda x, y: 1 / np.hypot(x, y),
            "norm3d$(x, y, x * y)": lambda x, y: np.sqrt(x * x + y * y + (x * y) ** 2),
            "rnorm3d$(x, 2, y)": lambda x, y: (x * x + y * y + 4) ** -0.5,
            "norm4d$(1, x, 2, y)": lambda x, y: np.sqrt(x * x + y * y + 5),
            "rnorm4d$(x, x, y, 1)": lambda x, y: (2 * x * x + y * y + 1) ** -0.5,
            "fmax$(x, y)": np.fmax,
            "fmin$(x, y)": np.fmin,
            "fdim$(x, y)": lambda x, y: np.fmax(x - y, 0),
            "fma$(x, y, x)": lambda x, y: x * y + x,
            "fmod$(x, y)": np.fmod,
            "remainder$(x, y)": remainder,
            "copysign$(x, y)": np.copysign,
            "nextafter$(x, y)": lambda x, y: x,
            "ldexp$(x, 3)": lambda x, y: 8 * x,
            "scalbn$(x, -2)": lambda x, y: x / 4,
            "scalbln$(x, 2)": lambda x, y: 4 * x,
            "pow$(x, T(3))": lambda x, y: x**3,
            "pow(x, -2)": lambda x, y: x**-2.0,
            "x * ilogb$(y)": lambda x, y: x * np.floor(np.log2(abs(y))),
            "x * (lrint$(y) + llround$(y))": lambda x, y: 2 * x * np.rint(y),
            "isfinite(x) && !isnan(y) && signbit(x) ? x : y": lambda x, y: np.where(x < 0, x, y),
        },
    ),
}
THROUGH_POINTERS = of_both(
    ANY,
    {
        "(sincos$(x, &p[0], &p[1]), p[0] + y * p[1])": lambda x, y: np.sin(x) + y * np.cos(x),
        "(sincospi$(x, &p[0], &p[1]), p[0] * p[1])": lambda x, y: np.sin(2 * np.pi * x) / 2,
        "(p[1] = modf$(x, p), p[1] + y * p[0])": lambda x, y: np.modf(x)[0] + y * np.trunc(x),
        "frexp$(x, &e)": lambda x, y: np.frexp(x)[0],
        "remquo$(x, y, &e)": remainder,
        "(p[0] = x, p[1] = y, norm$(2, p))": np.hypot,
        "(p[0] = x, p[1] = y, rnorm$(2, p))": lambda x, y: 1 / np.hypot(x, y),
    },
)
SPECIAL = {
    **of_x(ANY, **named(special, "erf erfc erfcx j0 j1"), normcdf=special.ndtr),
    **of_x(ANY, lgamma=special.gammaln, tgamma=special.gamma),
    **of_x(ANY, cyl_bessel_i0=special.i0, cyl_bessel_i1=special.i1),
    **of_x(POSITIVE, y0=special.y0, y1=special.y1),
    **of_x(SMALL, erfinv=special.erfinv),
    **of_x(SHARE, erfcinv=special.erfcinv, normcdfinv=special.ndtri),
    "jn$(3, x)": (lambda x, y: special.jv(3, x), POSITIVE),
    "yn$(2, x)": (lambda x, y: special.yv(2, x), POSITIVE),
}


def rounded(letter):
    """The intrinsics that name their rounding, for float (`f`) or double (`d`)."""
    forms = {
        f"__{letter}add_@(x, y)": (np.add, ANY),
        f"__{letter}sub_@(x, y)": (np.subtract, ANY),
        f"__{letter}mul_@(x, y)": (np.multiply, ANY),
        f"__{letter}div_@(x, y)": (np.divide, ANY),
        f"__{letter}rcp_@(x)": (lambda x, y: 1 / x, ANY),
        f"__{letter}sqrt_@(x)": (lambda x, y: np.sqrt(x), POSITIVE),
        "__fma$_@(x, y, y)": (lambda x, y: x * y + y, ANY),
    }
    modes = ("rn", "rz", "ru", "rd")
    return {text.replace("@", mode): form for text, form in forms.items() for mode in modes}


def in_ptx(instruction):
    return f'[&] {{ T r; asm("{instruction}.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }}()'


INTRINSICS = {
    **of_x(ANY, __sin=np.sin, __cos=np.cos, __exp=np.exp, __exp10=special.exp10),
    **of_x(ANY, __saturate=lambda x: np.clip(x, 0, 1)),
    **of_x(SMALL, __tan=np.tan),
    **of_x(POSITIVE, __log=np.log, __log2=np.log2, __log10=np.log10),
    "__powf(x, y)": (np.power, POSITIVE),
    "__frsqrt_rn(x)": (lambda x, y: x**-0.5, POSITIVE),
    "__fdividef(x, y)": (np.divide, ANY),
    "fdividef(x, y)": (np.divide, ANY),
    "__fmaf_ieee_rn(x, y, x)": (lambda x, y: x * y + x, ANY),
    "__double2float_rz(double(x) * y)": (np.multiply, ANY),
    "(__sincosf(x, &p[0], &p[1]), p[0] * p[1])": (lambda x, y: np.sin(2 * x) / 2, ANY),
    "__int_as_float(__float_as_int(x) & 0x7fffffff)": (lambda x, y: abs(x), ANY),
    "__uint_as_float(__float_as_uint(x) ^ 0x80000000)": (lambda x, y: -x, ANY),
    in_ptx("ex2.approx.ftz"): (lambda x, y: 2**x, ANY),
    in_ptx("lg2.approx"): (lambda x, y: np.log2(x), POSITIVE),
    in_ptx("rcp.approx.ftz"): (lambda x, y: 1 / x, ANY),
    in_ptx("tanh.approx"): (lambda x, y: np.tanh(x), SMALL),
}


def launch_of(expressions, dtype, options=(), head=""):
    """A function of two arrays, each with a row for each expression."""
    suffix = "f" if dtype == np.float32 else ""
    rows = "\n".join(
        f"{{ int i = {k} * blockDim.x + threadIdx.x, e; T x = xs[i], y = ys[i], p[2];"
        f" out[i] = {text.replace('$', suffix)}; }}"
        for k, text in enumerate(expressions)
    )
    source = f"{head}\nusing T = {jk.ctype(dtype)};\n"
    source += f"__global__ void math(const T* xs, const T* ys, T* out) {{\n{rows}\n}}"
    cu = jk.Module(source, options=options)
    return lambda x, y: cu.math(1, x.shape[1])(x, y, jk.out(x))


def slopes(launch, x, y):
    """The slopes of a map in `x` and in `y`, found in reverse, and along (1, 1/4), forward."""
    one = jnp.ones_like(x)
    return jnp.stack([*jax.vjp(launch, x, y)[1](one), jax.jvp(launch, (x, y), (one, one / 4))[1]])


def difference(f, dx, dy, h=2e-4):
    weights = {-2: 1, -1: -8, 1: 8, 2: -1}
    return lambda x, y: (
        sum(weight * f(x + k * h * dx, y + k * h * dy) for k, weight in weights.items()) / (12 * h)
    )


def assert_rows_close(table, found, wanted, tolerance):
    is_right = abs(np.float64(found) - wanted) <= tolerance * (0.1 + abs(wanted))
    wrong = {
        text: found[..., k, :] for k, text in enumerate(table) if not is_right[..., k, :].all()
    }
    assert not wrong


def inputs(table, dtype):
    x = np.array([points for _, points in table.values()], dtype)
    return x, np.broadcast_to(np.array(SECOND, dtype), x.shape)


def values_of(table):
    return lambda x, y: np.stack([f(x[k], y[k]) for k, (f, _) in enumerate(table.values())])


def assert_true_slopes(table, dtype, tolerance, **settings):
    launch, (x, y) = launch_of(table, dtype, **settings), inputs(table, dtype)
    value, found = jax.device_get(jit(lambda *at: (launch(*at), slopes(launch, *at)))(x, y))
    f, at = values_of(table), (np.float64(x), np.float64(y))
    assert_rows_close(table, value, f(*at), tolerance)
    wanted = np.stack([difference(f, *along)(*at) for along in ((1, 0), (0, 1), (1, 0.25))])
    assert_rows_close(table, found, wanted, tolerance)


GROUPS = {"elementary": ELEMENTARY | THROUGH_POINTERS, "special": SPECIAL}


def matching(pattern):
    rows = (row for table in GROUPS.values() for row in table.items())
    return {text: row for text, row in rows if re.search(pattern, text)}


@pytest.mark.parametrize("group", GROUPS)
def test_float_functions_have_their_true_slopes(group):
    assert_true_slopes(GROUPS[group], np.float32, 1e-4)


@pytest.mark.parametrize("group", GROUPS)
def test_double_functions_have_their_true_slopes(group, x64):
    assert_true_slopes(GROUPS[group], np.float64, 1e-8)


def test_float_intrinsics_have_their_true_slopes():
    assert_true_slopes(INTRINSICS | rounded("f"), np.float32, 2e-3)


def test_double_intrinsics_have_their_true_slopes(x64):
    assert_true_slopes(rounded("d"), np.float64, 1e-8)


def test_fast_math_keeps_the_slopes():
    changed = r"\b(sin|cos|sincos|tan|tanh|exp|exp10|log|log2|log10|r?sqrt)\$|pow\$\(x, y|x / y"
    assert_true_slopes(matching(changed), np.float32, 1e-2, options=["--use_fast_math"])


def test_slopes_that_are_more_than_arithmetic_have_true_slopes_themselves():
    table = matching(r"pow|hypot|atan2|a(sin|cos)h|erfcx|gamma|bessel|j1|jn|fmod|fmax|frexp|x / y")
    launch, (x, y) = launch_of(table, np.float32), inputs(table, np.float32)
    gradient, one = jax.grad(lambda x, y: launch(x, y).sum(), (0, 1)), np.ones_like(x)
    found = jit(lambda *at: jnp.stack(jax.jvp(gradient, at, (one, one / 2))[1]))(x, y)
    along = difference(values_of(table), 1, 0.5, 1e-3)
    wanted = [difference(along, *d, 1e-3)(np.float64(x), np.float64(y)) for d in ((1, 0), (0, 1))]
    assert_rows_close(table, np.asarray(found), np.stack(wanted), 1e-3)


@pytest.mark.parametrize("dtype, header", [(jnp.float16, "fp16"), (jnp.bfloat16, "bf16")])
def test_functions_of_16_bits_have_their_true_slopes(dtype, header):
    table = {
        **of_x(SMALL, hsin=np.sin, hcos=np.cos, hexp=np.exp, hexp2=np.exp2, hexp10=special.exp10),
        **of_x(POSITIVE, hlog=np.log, hlog2=np.log2, hlog10=np.log10, hsqrt=np.sqrt),
        **of_x(POSITIVE, hrsqrt=lambda x: x**-0.5, hrcp=np.reciprocal),
        **of_x(ANY, hfloor=np.floor, hrint=np.rint, __habs=np.abs, __hneg=np.negative),
        **of_both(ANY, {"__hdiv(x, y)": np.divide, "__hmax(x, y)": np.fmax}),
        "__hmin_nan(x, y)": (np.fmin, ANY),
        "__hmul_sat(x, y)": (lambda x, y: np.clip(x * y, 0, 1), ANY),
        "__hfma_relu(x, y, y)": (lambda x, y: np.fmax(x * y + y, 0), ANY),
    }
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    assert_true_slopes(table, dtype, tolerance, head=f"#include <cuda_{header}.h>")


def test_kinks_and_edges_follow_jax():
    table = {
        "fabsf(x)": lambda x, y: abs(x),
        "fmaxf(x, y)": jnp.maximum,
        "fminf(x, y)": jnp.minimum,
        "x > y ? 2 * x : y": lambda x, y: jnp.where(x > y, 2 * x, y),
        "powf(x, 2.f)": lambda x, y: x**2,
        "powf(x, 1.f)": lambda x, y: x,
        "x * floorf(y)": lambda x, y: x * jnp.floor(y),
    }
    x = np.tile(np.float32([0, 1, -2, 0]), (len(table), 1))
    y = np.tile(np.float32([0, 1, -2, 3]), (len(table), 1))

    def plain(x, y):
        return jnp.stack([f(x[k], y[k]) for k, f in enumerate(table.values())])

    found, wanted = (
        jit(slopes, static_argnums=0)(f, x, y) for f in (launch_of(table, np.float32), plain)
    )
    assert_close(found, wanted)


def test_a_slope_that_fits_a_float_is_found_though_the_textbook_formula_overflows():
    """Each row has x, y, and the slopes in them."""
    table = {
        "x / y": (1e25, 1e25, 1e-25, -1e-25),
        "y / x": (1e-25, 1e-25, -1e25, 1e25),
        "hypotf(x, y)": (3e30, 4e30, 0.6, 0.8),
        "hypotf(y, x)": (3e-30, 4e-30, 0.6, 0.8),
        "atan2f(x, y)": (1e25, 1e25, 5e-26, -5e-26),
        "atan2f(y, x)": (1e-25, 1e-25, -5e24, 5e24),
        "asinhf(x) + acoshf(y)": (1e25, 1e30, 1e-25, 1e-30),
        "tanhf(x) + expm1f(y)": (100, -30, 0, np.exp(-30)),
        "rsqrtf(x) + cbrtf(y)": (1e20, 1e30, -5e-31, 1e-20 / 3),
        "powf(x, 2.f) + log1pf(y)": (1e-30, 1e30, 2e-30, 1e-30),
    }
    x, y, in_x, in_y = np.float32(list(table.values())).T[..., None]
    found = jit(slopes, static_argnums=0)(launch_of(table, np.float32), x, y)
    np.testing.assert_allclose(found, [in_x, in_y, in_x + in_y / 4], rtol=1e-4)


@pytest.mark.parametrize("dtype, magic", [(np.float32, "0x1.8p23f"), (np.float64, "0x1.8p52")])
def test_rounding_by_adding_a_large_number_is_flat(dtype, magic, x64):
    table = {f"x - (fma$(x, y, {magic}) - {magic})": (lambda x, y: x - np.rint(x * y), ANY)}
    assert_true_slopes(table, dtype, 1e-5)
