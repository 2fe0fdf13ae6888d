"""`op.check` passes right kernels and rules, and says where wrong ones differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sample_ops import column_dot, make_cube, make_product, times
from support import normal

import jaxkern as jk

x, w = normal(5, 4), normal(4)


def product(reference=None, vjp=None, jvp=None, transpose=None):
    op = jk.op(times, reference=reference)
    if vjp:
        op.defvjp(lambda x, w: (op(x, w), (x, w)), lambda res, g: vjp(g, *res))
    if jvp:
        op.defjvp(lambda primals, tangents: (op(*primals), jvp(*primals, *tangents)))
    if transpose:
        op.deftranspose(transpose)
    return op


def with_slope(function, slope):
    op = jk.op(function)
    op.defvjp(lambda x: (op(x), x), lambda x, g: (g * slope(x),))
    return op


def test_right_rules_pass_against_the_reference_and_finite_differences():
    make_cube("vjp", "jvp", "reference").check(x, w)
    make_cube("vjp", "jvp").check(x, w)
    make_product().check(x, w)


def test_a_wrong_kernel_is_caught_at_its_index():
    op = jk.op(
        lambda x, w: {"y": times(x, w).at[3, 1].add(0.01)}, reference=lambda x, w: {"y": x * w}
    )
    message = r"`output\['y'\]` of op .* differs from the reference: 1 of 20 .* index \[3, 1\], got"
    with pytest.raises(AssertionError, match=message):
        op.check(x, w)
    op.check(x, w, atol=0.02)
    with pytest.raises(AssertionError, match=r"reference of op `times` returned float32\[4\]"):
        product(reference=lambda x, w: w).check(x, w)


@pytest.mark.parametrize("reference", [None, jnp.multiply])
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            {"vjp": lambda g, x, w: (g * w, 1.05 * column_dot(x, g))},
            r"cotangent of `w` from the backward rule of op `times` differs.* index \[0\]",
        ),
        (
            {"vjp": lambda g, x, w: ((g * w).at[2, 2].set(0), column_dot(x, g))},
            "cotangent of `x` from the backward rule",
        ),
        (
            {"jvp": lambda x, w, dx, dw: dx * w},
            r"tangent of `output` along `w` from the JVP rule of op `times`.* index \[0, 0\]",
        ),
        (
            {"transpose": lambda g, x, w: g * w[::-1]},
            "cotangent of `x` from the transpose rule of op `times`",
        ),
    ],
)
def test_a_wrong_rule_is_caught_and_named(reference, rules, message):
    with pytest.raises(AssertionError, match=message):
        product(reference, **rules).check(x, w)


def test_a_rule_that_returns_another_value_is_caught():
    op = jk.op(times)
    op.defvjp(lambda x, w: (op(x, w) + 1, (x, w)), lambda r, g: (g * r[1], column_dot(r[0], g)))
    with pytest.raises(AssertionError, match="the value that the forward rule returns"):
        op.check(x, w)


def test_an_op_that_is_not_linear_as_declared_is_caught():
    op = jk.op(lambda x, w: times(x, w) + 1)
    op.deftranspose(lambda g, x, w: times(g, w))
    with pytest.raises(AssertionError, match="is not linear in `x`"):
        op.check(x, w)


def test_a_function_that_differs_under_vmap_is_caught():
    first = jax.custom_batching.custom_vmap(lambda x: x)
    first.def_vmap(lambda size, batched, x: (x[::-1], True))
    with pytest.raises(AssertionError, match="differs under vmap from a loop"):
        jk.op(lambda x: first(x)).check(w)


def test_check_runs_the_kernel_even_under_use_reference():
    with jk.options(use_reference=True), pytest.raises(AssertionError, match="the reference"):
        product(reference=jnp.add).check(x, w)


@pytest.mark.parametrize(
    ("function", "slope", "values"),
    [
        (jax.nn.relu, lambda x: x > 0, np.float32([-1, -1e-6, 0, 1e-6, 1e-3, 2])),
        (jnp.log, lambda x: 1 / x, np.logspace(-6, 6, 50, dtype=np.float32)),
        (jnp.sin, jnp.cos, 1000 + normal(50)),
        (lambda x: 1e-9 * x * x, lambda x: 2e-9 * x, normal(50)),
        (lambda x: jnp.sum(x * x), lambda x: 2 * x, normal(500)),
        (jnp.exp, jnp.exp, normal(50).astype(jnp.bfloat16)),
        (jnp.exp, jnp.exp, normal(50) + 1j * normal(50, seed=1)),
        (lambda x: 1 / x, lambda x: -1 / x**2, np.float32([1, -2, 3, 1e-3, 2])),
    ],
    ids=["kink", "scales", "offset", "tiny", "reduction", "bfloat16", "complex", "pole"],
)
def test_finite_differences_tell_right_from_wrong_on_awkward_functions(function, slope, values):
    with_slope(function, slope).check(values)
    with pytest.raises(AssertionError, match="finite differences"):
        with_slope(function, lambda x: -1 * slope(x)).check(values)


def test_tolerances_follow_the_dtype(x64):
    op = jk.op(lambda x: x * (1 + 1e-6), reference=lambda x: x)
    op.check(w)
    with pytest.raises(AssertionError):
        op.check(w.astype(np.float64))
    op.check(w.astype(np.float64), rtol=1e-5)
    with pytest.raises(
        AssertionError, match="got 1152921504606846977, expected 1152921504606846976"
    ):
        jk.op(lambda x: x + 1, reference=lambda x: x).check(np.int64(2**60))


def test_nan_matches_only_nan():
    values = np.float32([1, np.nan, np.inf])
    jk.op(lambda x: x, reference=lambda x: x).check(values)
    with pytest.raises(AssertionError, match="got nan, expected 0"):
        jk.op(lambda x: x, reference=jnp.nan_to_num).check(values)


def test_check_refuses_traced_arguments_and_bad_tolerances():
    with pytest.raises(jk.ArgumentError, match="needs concrete arrays"):
        jax.jit(product().check)(x, w)
    with pytest.raises(jk.ArgumentError, match="rtol must be a number"):
        product().check(x, w, rtol=-1)


def test_a_slope_too_small_to_move_the_value_raises_no_alarm():
    op = jk.op(jnp.cos)
    op.defjvp(lambda primals, tangents: jax.jvp(jnp.cos, primals, tangents))
    op.check(np.float32([1e-3, 2e-3, 3e-5, -1e-3, 4e-3]))


def test_steps_that_span_whole_periods_raise_no_alarm():
    with_slope(lambda x: x % 1, jnp.ones_like).check(20 * normal(50))


def test_a_sum_that_cancels_may_differ_from_the_reference_by_rounding_alone():
    def in_order(x):
        return jax.lax.scan(lambda total, term: (total + term, None), np.float32(0), x)[0]

    centred = normal(1000) - normal(1000).mean()
    jk.op(in_order, reference=jnp.sum).check(centred)
    with pytest.raises(AssertionError, match="differs from the reference"):
        jk.op(lambda x: in_order(x) + 0.01, reference=jnp.sum).check(centred)


PARTS = jk.Module(r"""
template <class T> __global__ void copy(const float* x, T* y) { y[threadIdx.x] = x[threadIdx.x]; }
__global__ void larger(const float* x, float* y) { y[threadIdx.x] = fmaxf(y[threadIdx.x], x[0]); }
__global__ void smaller(const float* x, float* y) { y[threadIdx.x] = fminf(y[threadIdx.x], x[0]); }
__global__ void count(const float* x, int* y) { atomicAdd(y + threadIdx.x, 1); }
__global__ void staged(const float* x, float* y) {
  __shared__ float stage[4];
  if (threadIdx.x < 3) stage[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = 2 * stage[threadIdx.x];
}
__global__ void logarithm(const float* x, float* y) { y[threadIdx.x] = logf(x[threadIdx.x]); }
""")


def copy(x, threads=4, dtype=np.float32):
    return PARTS.copy(1, threads)(x, jk.out(4, dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: copy(x, 3),
        lambda x: copy(x, 3, np.int32),
        lambda x: copy(x, 3, np.bool_),
        lambda x: PARTS.larger(1, 4)(x, jk.out(x)),
        lambda x: PARTS.smaller(1, 4)(x, jk.out(x)),
        lambda x: PARTS.count(1, 4)(x, jk.out(4)),
        pytest.param(lambda x: PARTS.staged(1, 4)(x, jk.out(x)), marks=pytest.mark.cpu),
    ],
    ids=["float", "int", "bool", "maximum", "minimum", "sum", "shared"],
)
def test_an_output_that_was_not_written_fails(function):
    with pytest.raises(AssertionError, match=r"`output` of op .* holds poison in [14] of 4"):
        jk.op(function).check(w)


def test_a_reference_s_nan_does_not_excuse_an_unwritten_element():
    op = jk.op(lambda x: copy(x, 3), reference=lambda x: x)
    with pytest.raises(AssertionError, match=r"holds poison .* index \[3\]"):
        op.check(np.float32([1, 2, 3, np.nan]))


def test_a_derivative_that_was_not_written_fails_where_the_reference_s_is_nan():
    values = np.float32([1, 2, 3, -1])
    reverse, forward = (jk.op(lambda x: jnp.sqrt(x), reference=jnp.sqrt) for _ in range(2))
    reverse.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (copy(g / (2 * jnp.sqrt(x)), 3),))
    forward.defjvp(lambda p, t: (jnp.sqrt(*p), copy(t[0] / (2 * jnp.sqrt(*p)), 3)))
    for op, subject in (reverse, "cotangent of `x`"), (forward, "tangent of `output`"):
        with pytest.raises(AssertionError, match=f"The {subject} .* holds poison"):
            op.check(values)


def test_a_nan_that_is_the_answer_is_no_poison():
    jk.op(lambda x: PARTS.logarithm(1, 4)(x, jk.out(x))).check(np.float32([1, -1, np.nan, 2]))
    jk.op(lambda x: PARTS.copy(1, 3)(x, jk.out(x, fill=np.nan))).check(w)


DERIVED = jk.Module(r"""
__global__ void step(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] > 0; }
__global__ void rough(const float* x, float* y) {
  y[threadIdx.x] = __int_as_float(0x5f3759df - (__float_as_int(x[threadIdx.x]) >> 1));
}
// Smooth to the eye, and flat between its steps.
__global__ void stairs(const float* x, float* y) {
  y[threadIdx.x] = rint(x[threadIdx.x] * 0x1p40) * 0x1p-40 + x[threadIdx.x];
}
""")


def bare(name):
    return lambda x: DERIVED[name](1, 4)(x, jk.out(x))


def test_an_op_with_no_rule_has_its_derived_derivatives_checked():
    jk.op(times).check(x, w)
    stairs = jk.op(bare("stairs"))
    with pytest.raises(AssertionError, match=r"from the derived JVP .* finite differences"):
        stairs.check(w)
    stairs.check(w, derived=False)


def test_a_rule_or_a_reference_is_compared_with_the_derived_derivative_on_request():
    product(vjp=lambda g, x, w: (g * w, column_dot(x, g))).check(x, w, derived=True)
    close = product(vjp=lambda g, x, w: (1.001 * g * w, column_dot(x, g)))
    close.check(x, w)  # Finite differences are too coarse to see it.
    with pytest.raises(AssertionError, match=r"`x` from the backward rule .* the derived one"):
        close.check(x, w, derived=True)
    surrogate = jk.op(bare("step"), reference=lambda x: (x > 0) + (x - jax.lax.stop_gradient(x)))
    surrogate.check(w)
    with pytest.raises(AssertionError, match=r"derived JVP .* differs from the reference's"):
        surrogate.check(w, derived=True)


def test_a_surrogate_or_a_kernel_that_cannot_be_derived_raises_no_alarm():
    jk.op(lambda x: x + jax.lax.stop_gradient(bare("step")(x) - x) + times(x, w)).check(w)
    rough = jk.op(bare("rough"))
    rough.check(abs(w))
    with pytest.raises(jk.Error, match="integer arithmetic"):
        rough.check(abs(w), derived=True)
    jk.op(lambda x, derived: x * len(derived), static_argnames="derived").check(w, derived="own")
