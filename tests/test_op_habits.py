"""An op does what `jax.custom_vjp` around `jax.numpy` does, with a reference or without."""

import copy
import dataclasses
import pickle
import re
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify
from numpy.testing import assert_allclose
from sample_ops import assert_trees_close, launches, plain_cube, times
from support import normal, run_python

import jaxkern as jk

x, w = abs(normal(4)), normal(4, seed=1)
either_way = pytest.mark.parametrize("has_reference", [False, True])
cu = jk.Module("""
    __device__ float hypotenuse(float a, float b) { return sqrtf(a * a + b * b); }
    __global__ void root(const float* x, float* y) { y[threadIdx.x] = sqrtf(x[threadIdx.x]); }
""")


def make(body, has_reference):
    """The op of `body(multiply, *args)`."""
    reference = (lambda *args: body(jnp.multiply, *args)) if has_reference else None
    return jk.op(lambda *args: body(times, *args), reference=reference)


def grad(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def square(multiply, x):
    return multiply(x, x)


def positive_square(multiply, x):
    checkify.check((x > 0).all(), "negative")
    return multiply(x, x)


@either_way
def test_checkify_sees_the_checks_of_a_body_and_of_each_rule(has_reference):
    def message(function):
        assert checkify.checkify(function)(x)[0].get() is None
        return checkify.checkify(function)(-x)[0].get()

    checked, pulled, pushed = (make(f, has_reference) for f in (positive_square, square, square))
    pulled.defvjp(
        lambda x: (pulled(x), x), lambda x, g: (2 * g * jnp.sqrt(positive_square(times, x)),)
    )
    pushed.defjvp(lambda p, t: (positive_square(times, p[0]), 2 * p[0] * t[0]))
    for function in (jax.vmap(lambda x: checked(x[None])), *map(grad, (checked, pulled, pushed))):
        assert "negative" in message(function)
    found = grad(lambda x: checkify.checkify(checked)(x)[1])(x)
    assert_allclose(found, grad(jnp.square)(x), rtol=1e-5)


@either_way
def test_checkify_adds_its_own_checks_to_the_plain_jax_in_a_body(has_reference):
    op = make(lambda multiply, x: multiply(x, jnp.log(x)), has_reference)
    assert "nan" in checkify.checkify(op, checkify.float_checks)(-x)[0].get()


@either_way
def test_a_print_runs_once_in_a_gradient(has_reference):
    seen = []
    op = make(lambda m, x: jax.debug.callback(seen.append, x) or m(x, x), has_reference)
    assert_allclose(grad(op)(x), grad(jnp.square)(x), rtol=1e-5)
    jax.effects_barrier()
    assert len(seen) == 1


@either_way
def test_a_remat_policy_saves_a_named_residual_so_the_kernel_runs_once(has_reference):
    op = make(square, has_reference)
    op.defvjp(lambda x: (checkpoint_name(times(x, x), "y"),) * 2, lambda y, g: (2 * y**0.5 * g,))
    policy = jax.checkpoint_policies.save_only_these_names("y")
    loss = jax.value_and_grad(jax.checkpoint(lambda x: jnp.sin(op(x)).sum(), policy=policy))
    assert launches(loss, x) == 1
    assert_allclose(loss(x)[1], grad(jnp.square)(x), rtol=1e-5)


def test_a_reference_adds_nothing_to_what_a_compiled_loop_saves():
    def saved(has_reference):
        op = make(square, has_reference)
        op.defvjp(lambda x: (op(x),) * 2, lambda y, g: (2 * y**0.5 * g,))
        loop = grad(lambda x: jax.lax.scan(lambda c, _: (op(c + 1), None), x, length=4096)[0])
        return jax.jit(loop).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert saved(True) < 1.2 * saved(False)


@either_way
def test_refs_pass_through_a_body_and_its_rules(has_reference):
    def counted(multiply, total, x):
        total[...] += 1
        return multiply(x, x)

    def backward(saved, g):
        saved[0][...] += g
        return None, 2 * saved[1] * g

    op, total = make(counted, has_reference), jax.new_ref(jnp.zeros(4))
    assert_allclose(grad(lambda x: op(total, x))(x), grad(jnp.square)(x), rtol=1e-5)
    op.defvjp(lambda total, x: (op(total, x), (total, x)), backward)
    assert_allclose(grad(lambda x: op(total, x))(x), grad(jnp.square)(x), rtol=1e-5)
    assert_allclose(total[...], 2 + np.cos(x * x), rtol=1e-6)


@either_way
def test_axis_index_tells_examples_apart_that_share_every_argument(has_reference):
    op = make(lambda multiply, x: multiply(x, x) * jax.lax.axis_index("i"), has_reference)
    found = jax.vmap(lambda: (op(x), grad(op)(x)), axis_name="i", axis_size=2)()
    assert_trees_close(found, (np.stack([0 * x, x * x]), np.stack([0 * x, grad(jnp.square)(x)])))


@pytest.mark.parametrize("body", [positive_square, lambda multiply, x: jnp.sin(multiply(x, x))])
def test_an_export_for_several_platforms_takes_a_body_with_plain_jax_in_it(body):
    function = jax.jit(checkify.checkify(make(body, True)))
    assert "@jaxkern_launch" not in function.trace(x).lower(lowering_platforms=("tpu",)).as_text()
    platforms = ["tpu", "cuda" if jax.default_backend() == "gpu" else "cpu"]
    exported = jax.export.export(function, platforms=platforms, disabled_checks=jk.export_checks())
    assert_allclose(exported(x).call(x)[1], function(x)[1], rtol=1e-6)


def test_a_reference_transposes_a_body_whose_parts_are_not_linear():
    op = jk.op(lambda x: jnp.where(x == 0, 0, times(x, w)), reference=lambda x: x * w)
    assert_allclose(jax.linear_transpose(op, x)(x)[0], x * w)


def test_a_linear_op_that_reports_a_norm_can_be_transposed():
    op = jk.op(lambda x: jax.debug.callback(float, abs(x).max()) or times(x, w))
    op.deftranspose(lambda g, x: times(g, w))
    assert_allclose(jax.linear_transpose(op, x)(x)[0], x * w)


@either_way
@pytest.mark.parametrize("rule", ["vjp", "jvp", "transpose"])
def test_disable_jit_gives_concrete_values_to_a_body_and_its_rules(rule, has_reference):
    seen = {}

    def note(name, array):
        seen[name] = float(array[0])
        return array

    op = make(lambda multiply, x, a: multiply(note("body", x), jnp.full(4, a)), has_reference)
    if rule == "vjp":
        op.defvjp(lambda x, a: (op(x, a), a), lambda a, g: (a * note("rule", g), None))
    elif rule == "jvp":
        op.defjvp(lambda p, t: (op(note("rule", p[0]), p[1]), p[1] * t[0]))
    else:
        op.deftranspose(lambda g, x, a: a * note("rule", g))
    with jax.disable_jit():
        assert_allclose(jax.grad(lambda x: op(x, 2.0).sum())(x), [2] * 4)
    assert seen == {"body": x[0], "rule": x[0] if rule == "jvp" else 1}


@either_way
@pytest.mark.parametrize("rule", ["forward", "backward"])
def test_debug_nans_names_the_kernel_of_either_pass(rule, has_reference):
    root = jk.op(lambda x: cu.root(1, 4)(x, jk.out(x)))
    op = jk.op(lambda x: jnp.sin(root(x)), reference=jnp.sqrt if has_reference else None)
    op.defvjp(lambda x: (op(x), None), lambda _, g: (root(-abs(g)),))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\).* in root<<<"):
        jax.jit(grad(op))(-x if rule == "forward" else x)


@dataclasses.dataclass
class Boxed:
    value: jax.Array

    def __jax_array__(self):
        return self.value


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Param(Boxed):
    pass


def test_an_op_takes_what_jax_numpy_takes():
    op = jk.op(times)
    op.defvjp(lambda x, w: (op(x, w), (x, w)), lambda r, g: (g * r[1], g * r[0]))
    assert_allclose(op(Boxed(x), w=Param(w)), x * w)
    assert_allclose(jax.grad(lambda w: op(x, w).sum())(Param(w)).value, x)
    found = jax.grad(lambda w: jk.elementwise(cu.hypotenuse)(x, w).sum())(Param(w))
    assert_allclose(found.value, w / np.hypot(x, w), rtol=1e-5)


@pytest.mark.parametrize("wrap", [Param, lambda array: array])
def test_a_body_may_use_the_fields_of_such_an_object_and_a_rule_return_either(wrap):
    op = jk.op(lambda w: times(x, w.value))
    op.defvjp(lambda w: (op(w), None), lambda _, g: (wrap(g * x),))
    assert_allclose(jax.grad(lambda w: op(w).sum())(Param(w)).value, x)


@jk.op
def doubled(x):
    return times(x, jnp.full(4, 2.0))


doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (3 * g,))


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_ops_elementwise_functions_and_tunings_can_be_pickled_and_copied(pickler):
    tuning = jk.tune(lambda x, a: x * a, x, a=[1])
    things = doubled, jk.op(times, reference=plain_cube), jk.elementwise(cu.hypotenuse), tuning
    named, unnamed, mapped, tuned = pickle.loads(pickler.dumps(copy.deepcopy(things)))
    assert named is doubled is copy.copy(doubled)
    assert_allclose(jax.vjp(unnamed, x, w)[1](x), jax.vjp(plain_cube, x, w)[1](x), rtol=1e-6)
    assert_allclose(grad(lambda x: mapped(x, b=w))(x), grad(lambda x: jnp.hypot(x, w))(x), 1e-4)
    assert tuned == tuning


def test_cloudpickle_sends_the_op_of_a_script_with_its_rules(tmp_path):
    code = """
        import cloudpickle, pickle, sys, jaxkern as jk

        @jk.op(static_argnames="k")
        def scaled(x, k=2):
            return k * x

        scaled.defvjp(lambda x, k: (scaled(x, k), None), lambda _, g, k: (-k * g,))
        assert pickle.loads(pickle.dumps(scaled)) is scaled
        open(sys.argv[1], "wb").write(cloudpickle.dumps(scaled))
    """
    run_python(code, tmp_path / "op", env={"JAX_PLATFORMS": "cpu"})
    scaled = pickle.loads((tmp_path / "op").read_bytes())
    assert jax.value_and_grad(scaled)(1.0, k=3) == (3, -3)


def test_a_type_checker_sees_arguments_results_and_options(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(Path(jk.__file__).parents[1]))
    lines = [
        "import jaxkern as jk",
        "@jk.op(static_argnames='n')",
        "def f(n: int) -> str: return ''",
        "class Layer:",
        "    @jk.op",
        "    def g(self, n: int) -> str: return ''",
        "good: str = f(n=1) + Layer().g(1)",
        "f('1')  # wrong",
        "Layer().g('1')  # wrong",
        "number: int = f(1)  # wrong",
        "jk.op(static_argname='n')  # wrong",
    ]
    flags = "--config-file= --no-site-packages --follow-imports=silent --cache-dir"
    report = api.run([*flags.split(), str(tmp_path), "-c", "\n".join(lines)])[0]
    found = {lines[int(n) - 1] for n in re.findall(r"<string>:(\d+): error", report)}
    assert found == {line for line in lines if line.endswith("wrong")}
