"""An op is called as a jitted function is, and says what is wrong with a call or a rule."""

import copy
import dataclasses
import functools
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_ops import make_cube, times
from support import normal

import jaxkern as jk

x, w = normal(4), normal(4, seed=1)


@jk.op(static_argnames="power")
def scaled(x, w, power=1, *, shift=0.0):
    """Scales x by a power of w."""
    for _ in range(power):
        x = times(x, w)
    return x + shift


def grad(function, *args, **kwargs):
    return jax.grad(lambda *args: function(*args, **kwargs).sum())(*args)


def test_op_takes_positions_keywords_and_defaults():
    assert_allclose(scaled(x, w), x * w)
    assert_allclose(scaled(x, w, 2), x * w * w)
    assert_allclose(scaled(w=w, shift=1, x=x, power=2), x * w * w + 1, rtol=1e-6)


def test_op_keeps_its_name_docstring_signature_and_identity():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scales x by a power of w.")
    assert str(inspect.signature(scaled)) == "(x, w, power=1, *, shift=0.0)"
    assert "scaled" in repr(scaled)
    assert pickle.loads(pickle.dumps(scaled)) is copy.deepcopy(scaled) is scaled


def test_op_is_traced_once_for_each_type_and_static_value():
    traces = []

    @jk.op(static_argnames="mode")
    def counted(x, a, mode):
        traces.append(mode)
        return x * a

    counted.defvjp(lambda x, a, mode: (x * a, a), lambda a, g, mode: (g * a, None))
    for a, mode in [(1.0, "a"), (2.0, "a"), (3.0, "b"), (4.0, "a")]:
        assert_allclose(counted(x, a, mode), x * a)
    assert traces == ["a", "b"]


def test_op_can_be_lowered_and_shaped_like_a_jitted_function():
    assert_allclose(scaled.lower(x, w, 2).compile()(x, w), x * w * w)
    assert scaled.eval_shape(x, w).shape == (4,)
    assert "jaxkern_launch" in str(scaled.trace(x, w).jaxpr)


def test_op_works_as_a_method_and_over_a_partial():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: jax.Array

        @jk.op
        def __call__(self, x):
            return times(x, self.weight)

    Layer.__call__.defvjp(
        lambda layer, x: (layer(x), (layer, x)),
        lambda res, g: (Layer(g * res[1]), g * res[0].weight),
    )
    assert_allclose(jax.grad(lambda layer: layer(x).sum())(Layer(w)).weight, x)
    assert_allclose(jk.op(functools.partial(times, w=w))(x), x * w)


def test_op_takes_pytrees_none_and_any_number_of_arguments():
    @jk.op
    def chain(first, *rest, bias=None, **named):
        for factor in [*rest, *named.values()]:
            first = times(first, factor["w"])
        return {"y": first if bias is None else first + bias, "nothing": None}

    seen = []

    def backward(_, g):
        seen.append(g)
        return g["y"], {"w": 2 * g["y"]}, None, {"w": 3 * g["y"]}

    chain.defvjp(lambda *args, **kwargs: (chain(*args, **kwargs), None), backward)
    assert_allclose(chain(x, {"w": w}, last={"w": w})["y"], x * w * w)
    found = jax.grad(lambda a, b: chain(x, a, last=b)["y"].sum(), (0, 1))({"w": w}, {"w": w})
    assert_array_equal([found[0]["w"], found[1]["w"]], [[2] * 4, [3] * 4])
    assert seen[0]["nothing"] is None


def test_a_default_that_is_not_passed_stays_a_python_value():
    @jk.op
    def repeated(x, count=2, mode="fast"):
        return functools.reduce(times, [x] * count)

    repeated.defjvp(lambda p, t: (repeated(p[0]), p[1] * p[0] ** (p[1] - 1) * t[0]))
    assert_allclose(grad(repeated, x), 2 * x)


def test_static_arguments_and_their_defaults_reach_every_rule_as_keywords():
    seen = {}

    def note(name, result, **static):
        seen[name] = static
        return result

    @jk.op(static_argnames=("k", "mode"), reference=lambda x, **s: note("reference", 3 * x, **s))
    def tripled(x, k, mode="fast"):
        return times(x, jnp.full(4, float(k)))

    tripled.defvjp(
        lambda x, **s: note("fwd", (3 * x, None), **s), lambda _, g, **s: note("bwd", (3 * g,), **s)
    )
    tripled.defjvp(lambda p, t, **s: note("jvp", (3 * p[0], 3 * t[0]), **s))
    tripled.deftranspose(lambda g, x, **s: note("transpose", 3 * g, **s))
    tripled.check(x, k=3)
    names = "reference", "fwd", "bwd", "jvp", "transpose"
    assert seen == {name: {"k": 3, "mode": "fast"} for name in names}


def test_a_rule_may_declare_a_static_argument_where_the_op_does():
    @jk.op(static_argnames="k", reference=lambda x, k, w: k * x * w)
    def middle(x, k, w):
        return k * times(x, w)

    middle.defvjp(
        lambda x, k, w: (middle(x, k, w), (x, w)), lambda r, g, k: (k * g * r[1], k * g * r[0])
    )
    middle.check(x, 3, w)
    assert_allclose(grad(lambda x: middle(x, 3, w), x), 3 * w)


def test_defining_a_rule_discards_cached_traces():
    @jk.op
    def double(x):
        return times(x, jnp.full(4, 2.0))

    double(x)
    for factor in (2.0, 5.0):
        double.defvjp(lambda x: (double(x), None), lambda _, g, factor=factor: (factor * g,))
        assert_array_equal(grad(double, x), [factor] * 4)


def test_options_set_inside_jit_still_hold_in_the_backward_pass():
    targets = []

    @jk.op
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, g: (targets.append(jk.device().arch) or g,))

    @jax.jit
    def loss(x):
        with jk.options(arch="sm_86"):
            return same(x).sum()

    jax.grad(loss)(x)
    assert targets == ["sm_86"]


def test_rules_may_close_over_traced_values_but_are_not_differentiated_in_them():
    def weighted(w):
        @jk.op
        def inner(x):
            return times(x, w)

        inner.defvjp(lambda x: (inner(x), None), lambda _, g: (times(g, w),))
        return inner

    assert_allclose(jax.jit(lambda w: grad(weighted(w), x))(w), w)
    assert_allclose(jax.vmap(lambda w: grad(weighted(w), x))(np.stack([w, x])), [w, x])
    with pytest.raises(jk.Error, match=r"op `inner`.*closes over(.|\n)*Pass the value as an arg"):
        grad(lambda w: weighted(w)(x), w)


def test_op_and_its_rules_run_with_jit_disabled():
    with jax.disable_jit():
        assert_allclose(grad(make_cube("vjp", "jvp", "reference"), x, w), 3 * x**2 * w, rtol=1e-6)


@pytest.mark.parametrize("reference", [None, jnp.multiply])
def test_a_backward_rule_may_have_effects(reference):
    seen = []
    op = jk.op(times, reference=reference)
    op.defvjp(
        lambda x, w: (op(x, w), w),
        lambda w, g: (jax.debug.callback(seen.append, g, ordered=True) or g * w, None),
    )
    jax.jit(functools.partial(grad, op))(x, w)
    jax.effects_barrier()
    assert_array_equal(seen, [[1] * 4])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.op(3), "takes a function"),
        (lambda: jk.op(times, static_argnames="n"), "static_argnames of op `times` has 'n'.*x, w"),
        (lambda: jk.op(times, batch_argnames=[0]), "batch_argnames of op `times` has 0"),
        (lambda: jk.op(times, static_argnames="x", batch_argnames="x"), "`x` in both"),
        (lambda: jk.op(times, reference="plain"), "reference of op `times` must be a function"),
        (lambda: jk.op(times).defvjp(times, None), "times.defvjp takes functions"),
        (lambda: jk.op(times).deftranspose(times, 2), "argnum=2.*not static: x, w"),
        (lambda: scaled(x), r"op scaled\(x, w.*missing a required argument: 'w'"),
        (lambda: scaled(x, w, size=3), "unexpected keyword argument 'size'"),
        (lambda: scaled(x, w, [1]), "op `scaled`: argument `power` is static.*not hashable"),
        (lambda: scaled(x, w, shift="up"), r"`shift` holds 'up'.*\n.*static_argnames"),
    ],
)
def test_a_bad_definition_or_call_says_what_is_wrong(action, message):
    with pytest.raises(jk.ArgumentError, match=message):
        action()


def test_a_traced_argument_used_as_a_python_value_is_named():
    op = jk.op(lambda x, count: [x] * int(count))
    op.deftranspose(lambda g, x, count: sum(g))
    with pytest.raises(jax.errors.ConcretizationTypeError, match="argument count"):
        op(x, 2)


@pytest.mark.parametrize(
    ("fwd", "bwd", "message"),
    [
        (times, None, r"forward rule of op `times` must return a pair \(value, residuals\)"),
        (lambda x, w: ([x], None), None, r"value \[float32\[4\]\], but the structure must be"),
        (lambda x, w: (x[:2], None), None, r"float32\[2\] as the value of `output`.*float32\[4\]"),
        (lambda x: (x, None), None, r"forward rule of op `times` is called with 2 positional"),
        (None, lambda _, g: g, r"backward rule of op `times` must return a tuple.*\(x, w\)"),
        (None, lambda _, g: (g,), r"for each argument.*returned \(float32\[4\],\)"),
        (None, lambda _, g: (g, g.sum()), r"float32\[\] as the cotangent of `w`.*float32\[4\]"),
        (None, lambda _, g: (g, [g]), "but the structure must be"),
        (None, lambda _, g: (1j * g, g), r"complex64\[4\] as the cotangent of `x`"),
        (None, lambda _, g: ("g", g), "'g' as the cotangent of `x`"),
    ],
)
def test_a_vjp_rule_of_the_wrong_structure_is_named(fwd, bwd, message):
    op = jk.op(times)
    op.defvjp(fwd or (lambda x, w: (x, None)), bwd or (lambda _, g: (g, g)))
    with pytest.raises(jk.ArgumentError, match=message):
        grad(op, x, w)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, t: t[0], r"JVP rule of op `times` must return a pair \(value, tangent\)"),
        (lambda p, t: (p[0], t), "JVP rule of op `times` returned the tangent.*structure must be"),
        (lambda p, t: (p[0], t[0].astype("float16")), r"float16\[4\] as the tangent of `output`"),
    ],
)
def test_a_jvp_rule_of_the_wrong_structure_is_named(rule, message):
    op = jk.op(times)
    op.defjvp(rule)
    with pytest.raises(jk.ArgumentError, match=message):
        jax.jvp(op, (x, w), (x, w))


def test_a_transpose_or_a_reference_of_the_wrong_structure_is_named():
    op = jk.op(times)
    op.deftranspose(lambda g, x, w: (g, None))
    with pytest.raises(jk.ArgumentError, match="transpose rule of op `times` returned the cotan"):
        grad(op, x, w)
    with pytest.raises(jk.ArgumentError, match=r"reference of op `times` returned float32\[\]"):
        grad(jk.op(times, reference=jnp.vdot), x, w)


def test_a_rule_that_lacks_a_static_keyword_is_told_so():
    op = jk.op(lambda x, k=1: x, static_argnames="k")
    op.defvjp(lambda x, k: (x, None), lambda _, g: (g,))
    with pytest.raises(jk.ArgumentError, match=r"keywords k(.|\n)*every static argument as a key"):
        grad(op, x)
