"""Ops compose with every mode of differentiation, and agree with plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_derivatives import SymbolicZero
from numpy.testing import assert_allclose, assert_array_equal
from sample_ops import (
    assert_trees_close,
    cu,
    launches,
    make_cube,
    make_product,
    plain_cube,
    times,
)
from support import normal

import jaxkern as jk

x, w, xs = normal(2, 3) / 2, normal(3) / 2, normal(4, 2, 3) / 2


def loss(f):
    return lambda x, w: jnp.sum(jnp.sin(f(x, w)))


def grad(f):
    return jax.grad(f, (0, 1))


def scan(f):
    return lambda x, w: jax.lax.scan(lambda c, row: (jnp.tanh(f(c, w)) + row, None), x, xs)[0]


def cond(f):
    return lambda x, w: jax.lax.cond(x[0, 0] < 9, f, lambda x, w: x + w, x, w)


def loop(f):
    def step(state):
        return state[0] + 1, jnp.tanh(f(*state[1:])) + 0.5, state[2]

    return lambda x, w: jax.lax.while_loop(lambda state: state[0] < 3, step, (0, x, w))[1]


def jvp(f):
    return lambda x, w: jax.jvp(f, (x, w), (x + 1, w - 1))


FORWARD = {
    "jvp": jvp,
    "jvp in one argument": lambda f: lambda x, w: jax.jvp(lambda w: f(x, w), (w,), (w,)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x + 1, w),
    "jvp of vmap": lambda f: jvp(lambda x, w: jax.vmap(f, (0, None))(xs * x, w)),
    "jvp of scan": lambda f: jvp(scan(f)),
    "jvp of while_loop": lambda f: jvp(loop(f)),
}
REVERSE = {
    "grad": lambda f: jax.value_and_grad(loss(f), (0, 1)),
    "grad in one argument": lambda f: jax.grad(loss(f), 1),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(grad(loss(f)), (0, None))(xs * x, w),
    "grad of vmap": lambda f: grad(
        loss(lambda x, w: jax.vmap(f, (1, None))((xs * x).swapaxes(0, 1), w))
    ),
    "grad of nested vmap": lambda f: grad(
        loss(lambda x, w: jax.vmap(jax.vmap(f, (0, None)), (None, 0))(xs * x, x + w))
    ),
    "checkpoint": lambda f: grad(jax.checkpoint(loss(f))),
    "scan": lambda f: grad(loss(scan(f))),
    "cond": lambda f: grad(loss(cond(f))),
    "grad in while_loop": lambda f: loop(lambda x, w: jax.grad(loss(f))(x, w)),
}
HIGHER = {
    "hessian": lambda f: jax.hessian(loss(f), (0, 1)),
    "grad of grad": lambda f: grad(loss(lambda x, w: sum(grad(loss(f))(x, w)))),
    "grad of jvp": lambda f: grad(loss(lambda x, w: jvp(f)(x, w)[1])),
    "third order": lambda f: jvp(jvp(grad(loss(f)))),
}
ALL = FORWARD | REVERSE | HIGHER
SOME = {name: ALL[name] for name in ("jacfwd", "grad", "grad of vmap", "checkpoint", "hessian")}


def cube_with_linear_jvp():
    product, cube = make_product(), make_cube()

    def rule(primals, tangents):
        (x, w), (dx, dw) = primals, tangents
        return cube(x, w), product(3 * x * x * dx, w) + product(x**3, dw)

    cube.defjvp(rule)
    return cube


OPS = {
    "vjp": (make_cube("vjp"), plain_cube, REVERSE),
    "jvp": (make_cube("jvp"), plain_cube, FORWARD),
    "vjp and jvp": (make_cube("vjp", "jvp"), plain_cube, FORWARD | REVERSE),
    "transposes": (make_product(), jnp.multiply, ALL),
    "reference": (make_cube("reference"), plain_cube, SOME),
    "vjp and reference": (make_cube("vjp", "reference"), plain_cube, ALL),
    "jvp and reference": (make_cube("jvp", "reference"), plain_cube, SOME),
    "jvp of linear ops": (cube_with_linear_jvp(), plain_cube, SOME),
}


def in_modes(f, modes):
    """One program for all the modes compiles much faster than one each."""
    function = jax.jit(lambda x, w: {name: mode(f)(x, w) for name, mode in modes.items()})
    return function.lower(x, w).compile({"xla_backend_optimization_level": 0})(x, w)


@functools.cache
def in_every_mode(plain):
    return in_modes(plain, ALL)


def assert_agrees(op, plain, modes):
    expected = in_every_mode(plain)
    assert_trees_close(in_modes(op, modes), {name: expected[name] for name in modes}, 1e-4)


@pytest.mark.parametrize("kind", OPS)
def test_every_composition_agrees_with_plain_jax(kind):
    assert_agrees(*OPS[kind])


@pytest.mark.parametrize("kind", ["vjp and jvp", "transposes", "vjp and reference"])
def test_derivatives_work_outside_jit(kind):
    op, plain, _ = OPS[kind]
    for mode in (jvp, REVERSE["grad"]):
        assert_trees_close(mode(op)(x, w), mode(plain)(x, w))


def test_a_vjp_rule_made_of_linear_ops_gives_second_derivatives():
    product = make_product()
    square = jk.op(lambda x: times(x, x))
    square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * product(g, x),))
    found = jax.jit(jax.jacrev(jax.grad(lambda x: jnp.sum(jnp.sin(square(x))))))(w)
    assert_trees_close(found, jax.jit(jax.hessian(lambda x: jnp.sum(jnp.sin(x * x))))(w))


@pytest.mark.parametrize("rules", ["vjp and jvp", "jvp and transposes"])
def test_rules_that_call_their_own_op_give_higher_derivatives(rules):
    op = make_product() if "transposes" in rules else jk.op(times)
    op.defjvp(lambda p, t: (op(*p), op(t[0], p[1]) + op(p[0], t[1])))
    if "vjp" in rules:
        op.defvjp(lambda *xs: (op(*xs), xs), lambda r, g: (op(g, r[1]), (g * r[0]).sum(0)))
    assert_agrees(op, jnp.multiply, {name: HIGHER[name] for name in ("hessian", "grad of grad")})


def test_a_gradient_holds_no_jvp_kernel_and_a_jvp_no_backward_kernel():
    both = make_cube("vjp", "jvp", "reference")
    assert launches(grad(loss(both)), x, w) == launches(grad(loss(make_cube("vjp"))), x, w) == 4
    assert launches(jvp(both), x, w) == 2
    assert launches(jvp(make_cube("jvp")), x, w) == 1


def test_with_both_rules_the_value_comes_from_fwd_and_only_the_tangent_from_the_jvp_rule():
    op = jk.op(lambda x: times(x, x))
    op.defvjp(lambda x: (x + 1, None), lambda _, g: (2 * g,))
    op.defjvp(lambda p, t: (p[0] + 100, 3 * t[0]))
    assert_allclose(op(w), w * w)
    assert_allclose(jax.jvp(op, (w,), (w,)), [w + 1, 3 * w])
    assert_array_equal(jax.grad(lambda x: op(x).sum())(w), [2] * 3)


def test_a_jvp_rule_that_can_be_transposed_is_preferred_to_the_reference():
    op = jk.op(lambda x: times(x, x), reference=jnp.square)
    op.defjvp(lambda p, t: (op(p[0]), 7 * t[0]))
    assert_array_equal(jax.grad(lambda x: op(x).sum())(w), [7] * 3)
    op.defjvp(lambda p, t: t[0])  # The reference does not cover up a faulty rule.
    with pytest.raises(jk.ArgumentError, match="must return a pair"):
        jax.grad(lambda x: op(x).sum())(w)


def test_an_op_without_rules_has_the_derivatives_of_its_parts():
    cube = make_cube("vjp")
    layer = jk.op(lambda x, w: cube(x, w) + times(jax.lax.stop_gradient(x), jnp.ones(3)))
    assert_allclose(jax.grad(lambda x: layer(x, w).sum())(x), 3 * x**2 * w, rtol=1e-6)


@jk.op
def take(table, index):
    shape = index.shape
    outputs = jk.out(shape), jk.out(shape)
    y, sign = cu.take(threads=index.size)(table["values"], index, *outputs, index.size)
    return {"y": y * table["gain"], "sign": sign, "twice": 2 * y}


def take_backward(residuals, g):
    table, index, y = residuals
    assert g["sign"].dtype == jax.dtypes.float0
    total, zeros = g["y"] * table["gain"] + 2 * g["twice"], jk.out(table["values"], fill=0)
    values = cu.put(threads=index.size)(total, index, zeros, index.size)
    return {"values": values, "gain": jnp.vdot(g["y"], y)}, None


def take_forward(primals, tangents):
    (table, index), (d_table, d_index) = primals, tangents
    assert d_index.dtype == jax.dtypes.float0
    out, moved = take(table, index), take({**table, "values": d_table["values"]}, index)
    return out, {**moved, "sign": None, "y": moved["y"] + out["twice"] / 2 * d_table["gain"]}


take.defvjp(lambda t, i: (out := take(t, i), (t, i, out["twice"] / 2)), take_backward)
take.defjvp(take_forward)


def test_pytrees_several_outputs_and_integers_pass_through_both_rules():
    def plain(table, index):
        y = table["values"][index]
        return {"y": y * table["gain"], "sign": (y > 0).astype(jnp.int32), "twice": 2 * y}

    def run(f, table, index=np.array([2, 0, 2, 1], np.int32)):  # noqa: B008
        def total(table, index):
            out = f(table, index)
            return jnp.sum(out["y"] ** 2 * (1 + out["sign"]))

        pushed = jax.jvp(lambda table: f(table, index), (table,), (table,))
        mapped = jax.grad(
            lambda t: jax.vmap(total, (None, 0))(t, np.stack([index, index // 2])).sum()
        )
        return pushed, jax.grad(total, (0, 1), allow_int=True)(table, index), mapped(table)

    table = {"values": w, "gain": np.float32(1.5)}
    found, expected = (jax.jit(functools.partial(run, f))(table) for f in (take, plain))
    assert_trees_close(found, expected)


@pytest.mark.parametrize("rules", ["vjp", "jvp", "vjp and jvp"])
def test_an_output_that_the_examples_share_is_counted_once_under_vmap(rules):
    def plain(s, w):
        return s * w, 2 * w

    op = jk.op(plain)
    if "vjp" in rules:
        op.defvjp(lambda *xs: (op(*xs), xs), lambda r, g: (g[0] * r[1], g[0] * r[0] + 2 * g[1]))
    if "jvp" in rules:  # Its second tangent is batched, though the second value is not.
        op.defjvp(lambda p, t: (op(*p), (t[0] * p[1] + t[1] * p[0], (2 + 0 * p[0]) * t[1])))

    def run(f):
        mapped = jax.vmap(jax.vmap(f, (0, None)), (None, 0))
        return jax.jit(jax.value_and_grad(lambda w: sum(map(jnp.sum, mapped(x[0], w)))))(w)

    assert_trees_close(run(op), run(plain))


def test_symbolic_zeros_show_what_is_not_perturbed():
    seen = {}
    op = jk.op(lambda x, w: (times(x, w), times(w, w)))

    def fwd(x, w):
        seen["fwd"] = x.perturbed, w.perturbed
        return op(x.value, w.value), w.value

    def bwd(w, g):
        seen["bwd"] = tuple(type(part) is SymbolicZero for part in g)
        return g[0] * w, None

    def rule(primals, tangents):
        seen["jvp"] = tuple(type(part) is SymbolicZero for part in tangents)
        return op(*primals), (tangents[0] * primals[1], tangents[1])

    op.defvjp(fwd, bwd, symbolic_zeros=True)
    op.defjvp(rule, symbolic_zeros=True)
    assert_allclose(jax.grad(lambda x: op(x, w)[0].sum())(x), [w, w])
    assert_trees_close(jax.jvp(lambda x: op(x, w), (x,), (x,))[1], (x * w, 0 * w))
    assert seen == {"fwd": (True, False), "bwd": (False, True), "jvp": (False, True)}


def test_none_is_a_zero_cotangent_and_a_cotangent_takes_its_arguments_dtype():
    op = jk.op(lambda x, rest: times(x.astype(jnp.float32), rest[0]))
    op.defvjp(
        lambda x, rest: (op(x, rest), (rest[0], x.shape)),
        lambda r, g: ((g * r[0]).reshape(r[1]), None),
    )
    found = grad(lambda x, rest: op(x, rest).sum())(w.astype(jnp.bfloat16), (w, x))
    assert_trees_close(found, (w.astype(jnp.bfloat16), (0 * w, 0 * x)))


@jk.op(static_argnames="side")
def stencil(x, side=1):
    return cu.stencil(threads=x.size)(x, jk.out(x), x.size, side)


stencil.deftranspose(lambda g, x, side: cu.stencil(threads=g.size)(g, jk.out(x), x.size, -side))
MATRIX = 3 * np.eye(8, dtype=np.float32) - np.roll(np.eye(8, dtype=np.float32), 1, axis=1)


def test_linear_transpose_and_its_transpose_match_the_matrix():
    v = normal(8)
    transposed = jax.linear_transpose(stencil, v)
    assert_allclose(transposed(v)[0], MATRIX.T @ v, atol=1e-6)
    assert_allclose(jax.linear_transpose(transposed, v)((v,))[0], MATRIX @ v, atol=1e-6)


@pytest.mark.parametrize("rules", [(), ("vjp",), ("reference",)])
def test_linear_transpose_works_in_each_argument_of_a_bilinear_op(rules):
    product = jk.op(times, reference=jnp.multiply) if "reference" in rules else make_product()
    if "vjp" in rules:
        product.defvjp(lambda x, w: (product(x, w), w), lambda w, g: (g * w, None))
    assert_allclose(jax.linear_transpose(lambda x: product(x, w), x)(x)[0], x * w)
    assert_allclose(jax.linear_transpose(lambda w: product(x, w), w)(x)[0], (x * x).sum(0), 1e-6)


def test_gmres_solves_with_a_linear_op_and_is_differentiable():
    def first(b):
        solution = jax.scipy.sparse.linalg.gmres(stencil, b, restart=8)[0]
        return solution[0], solution

    gradient, solution = jax.jit(jax.grad(first, has_aux=True))(normal(8))
    assert_allclose(solution, np.linalg.solve(MATRIX, normal(8)), atol=1e-4)
    assert_allclose(gradient, np.linalg.inv(MATRIX)[0], atol=1e-4)


def linear_in_x(**options):
    op = jk.op(times, **options)
    op.deftranspose(lambda g, x, w: times(g, w))
    return op


def test_the_reference_supplies_the_arguments_that_have_no_transpose():
    found = jax.jit(grad(loss(linear_in_x(reference=jnp.multiply))))(x, w)
    assert_trees_close(found, jax.jit(grad(loss(jnp.multiply)))(x, w))


@pytest.mark.parametrize(
    ("transform", "function", "plain"),
    [
        (grad, times, jnp.multiply),
        (grad, make_cube(), lambda x, w: w * x**3),
        (grad, linear_in_x(), jnp.multiply),
        (jax.hessian, make_cube("vjp", "jvp"), lambda x, w: w * x**3),
    ],
)
def test_what_no_rule_gives_is_derived_from_the_kernel(transform, function, plain):
    found, expected = (jax.jit(transform(loss(f)))(x, w) for f in (function, plain))
    assert_trees_close(found, expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jvp(make_cube("vjp")), r"op `cube` has a rule for reverse mode only.*\n.*cube.defjvp"),
        (grad(loss(make_cube("jvp"))), r"the JVP rule of op `cube`.*\n.*cube.defvjp"),
        (
            lambda x, w: jax.linear_transpose(lambda w: linear_in_x()(x, w), w)(x),
            r"op `times` is transposed in.*\n.*times.deftranspose",
        ),
    ],
)
def test_a_missing_rule_names_the_op_and_the_fix(function, message):
    with pytest.raises(jk.Error, match=message):
        jax.jit(function)(x, w)


def broken(x, w):
    raise RuntimeError("traced")


def test_use_reference_never_traces_the_body_or_the_rules():
    op = jk.op(broken, reference=plain_cube)
    op.defvjp(broken, broken)
    with jk.options(use_reference=True):
        assert_trees_close(REVERSE["grad"](op)(x, w), REVERSE["grad"](plain_cube)(x, w))
        assert launches(make_cube(), x, w) == 1  # An op without a reference is left as it is.
    with pytest.raises(RuntimeError, match="traced"):  # An error never triggers the reference.
        op(x, w)


def test_the_reference_is_not_traced_where_the_kernels_serve():
    op = jk.op(times, reference=broken)
    op.defvjp(lambda x, w: (op(x, w), w), lambda w, g: (times(g, w), None))
    assert_allclose(jax.grad(lambda x: op(x, w).sum())(x), [w, w])


@pytest.mark.parametrize("rules", [(), ("vjp",), ("jvp",), ("transposes",)])
def test_other_platforms_get_the_reference_for_values_and_derivatives(rules):
    linear = "transposes" in rules
    op = make_product(reference=jnp.multiply) if linear else make_cube("reference", *rules)
    function = jax.jit(lambda x, w: (jvp(op)(x, w), grad(loss(jax.vmap(op, (0, None))))(x, w)))
    assert "jaxkern" not in "".join(
        targets(function.trace(x, w).lower(lowering_platforms=("tpu",)))
    )


def targets(lowered):
    return [line.split("(")[0] for line in lowered.as_text().splitlines() if "custom_call" in line]


def test_an_export_for_several_platforms_holds_the_kernel_and_the_reference():
    op = jk.op(times, reference=lambda x, w: jnp.arctan2(x, w))
    platforms = ["tpu", "cuda" if jax.default_backend() == "gpu" else "cpu"]
    exported = jax.export.export(
        jax.jit(op), platforms=platforms, disabled_checks=jk.export_checks()
    )(x, w)
    assert "atan2" in exported.mlir_module()
    assert_allclose(exported.call(x, w), x * w)


def test_a_second_derivative_through_scan_keeps_the_rule():
    def derivatives(decorate):
        step = decorate(lambda s, w, t: (s * w, t))
        step.defvjp(
            lambda s, w, t: (step(s, w, t), (s, w)),
            lambda saved, g: (g[0] * saved[1], None, g[1] + g[0] * saved[0]),
        )

        def loss(w):
            def body(carry, _):
                carry = step(jnp.sin(carry[0]), jax.lax.stop_gradient(w), carry[1])
                return carry, carry[0]

            return jax.lax.scan(body, (1.0, w), length=3)[1].sum()

        through_value = jax.grad(lambda w: jax.value_and_grad(loss)(w)[0])
        return [through_value(0.5), jax.grad(jax.grad(loss))(0.5)]

    np.testing.assert_allclose(derivatives(jk.op), derivatives(jax.custom_vjp), rtol=1e-6)
