"""With `batch_argnames`, rows are split over an automatic mesh and shared gradients held once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sample_ops import assert_trees_close, column_dot, make_cube, make_product, plain_cube, times
from support import normal

import jaxkern as jk

x, w, xs = normal(8, 3) / 2, normal(3) / 2, normal(4, 4, 3) / 2
KINDS = {
    "vjp": (make_cube("vjp", batch_argnames="x"), plain_cube),
    "all rules": (make_cube("vjp", "jvp", "reference", batch_argnames="x"), plain_cube),
    "transposes": (make_product(batch_argnames="x"), jnp.multiply),
    "derived": (make_cube(batch_argnames="x"), plain_cube),
}


def with_gradients(f):
    def loss(x, w):
        y = f(x, w)
        return jnp.sum(jnp.sin(y)), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def recording(function=times, **options):
    """`x * w`, and the shapes of `x` that its backward rule has been traced for."""
    op, shapes = jk.op(function, batch_argnames="x", **options), []

    def backward(saved, g):
        shapes.append(g.shape)
        return op(g, saved[1]), column_dot(saved[0], g)

    op.defvjp(lambda x, w: (op(x, w), (x, w)), backward)
    return op, shapes


def each(f, axis=0):
    return jax.vmap(f, (axis, None))


def test_grad_of_vmap_holds_one_gradient_of_a_shared_weight():
    op = jk.op(lambda x, w: times(x, w[0]), batch_argnames="x")
    op.defvjp(
        lambda x, w: (op(x, w), (x, w)),
        lambda r, g: (None, times(jnp.ones_like(r[1]), column_dot(r[0], g))),
    )
    weight, batch = normal(4096, 8), normal(16, 4, 2, 8)
    gradient = jax.jit(jax.grad(lambda w, xs: each(each(op))(xs, w).sum()))
    memory = gradient.lower(weight, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * weight.nbytes


@pytest.mark.parametrize(
    ("mapped", "rows"),
    [
        (lambda f: each(f, 1), 16),
        (lambda f: jax.checkpoint(each(jax.jit(f))), 16),
        (lambda f: lambda x, w: each(each(f))(x.reshape(2, 4, 2, 3), w), 16),
        (lambda f: lambda x, w: jax.vmap(each(f), (None, 0))(x, jnp.stack([w, 2 * w])), 16),
        (lambda f: lambda x, w: each(jax.vmap(f, (None, 0)), 1)(x, jnp.stack([w, 2 * w])), 16),
        (lambda f: lambda x, w: jax.vmap(f)(x, x[0] * w), 4),
    ],
)
def test_examples_that_share_a_weight_are_more_rows_to_the_backward_rule(mapped, rows):
    op, shapes = recording()
    found = with_gradients(mapped(op))(xs, w)
    assert_trees_close(found, with_gradients(mapped(jnp.multiply))(xs, w))
    assert set(shapes) == {(rows, 3)}


def test_rows_that_the_examples_share_are_repeated_for_each():
    def both(x, y, w):
        return times(x + y, w)

    op = jk.op(both, batch_argnames=("x", "y"), reference=lambda x, y, w: (x + y) * w)
    found, expected = (
        jax.jit(jax.grad(lambda *a, f=f: jax.vmap(f, (0, None, None))(*a).sum() ** 2, (0, 1, 2)))
        for f in (op, both)
    )
    assert_trees_close(found(xs, xs[0], w), expected(xs, xs[0], w))


def test_vmap_of_grad_still_gives_each_example_its_gradient():
    found = jax.jit(each(jax.grad(lambda x, w: recording()[0](x, w).sum(), 1)))(xs, w)
    assert_trees_close(found, xs.sum(1))


def few_rows(x, w):
    assert len(x) == 4, "a tile has four rows"
    return times(x, w)


def test_an_op_that_cannot_take_more_rows_is_vmapped_as_it_is():
    op, shapes = recording(few_rows)
    assert_trees_close(with_gradients(each(op))(xs, w), with_gradients(jnp.multiply)(xs, w))
    assert shapes == [(4, 3)]


def test_a_side_effect_is_not_repeated_under_grad_of_vmap():
    seen = []
    op, _ = recording(lambda x, w: jax.debug.callback(seen.append, w) or times(x, w))
    with_gradients(each(op))(xs, w)
    jax.effects_barrier()
    assert len(seen) == 2  # Both rules call the op.


def test_check_finds_rows_that_are_not_independent():
    centred = jk.op(lambda x, w: times(x - x.mean(0), w), batch_argnames="x")
    with pytest.raises(AssertionError, match="batch_argnames promises"):
        centred.check(x, w)


def on_mesh(array, shape, *spec, kind=AxisType.Auto):
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape))
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def without_moving_rows(function, *args):
    compiled = function.lower(*args).compile()
    text = compiled.as_text()
    assert "jaxkern" in text
    assert not any(name in text for name in ("all-gather", "all-to-all", "collective-permute"))
    return compiled(*args)


@pytest.mark.cpu  # One GPU makes no mesh.
@pytest.mark.parametrize(
    ("kind", "shape", "axes"),
    [*((kind, (4,), "a") for kind in KINDS), ("vjp", (2, 2), "b"), ("vjp", (2, 2), ("a", "b"))],
)
def test_an_automatic_mesh_splits_the_rows_forward_and_backward(kind, shape, axes):
    op, plain = KINDS[kind]
    found = without_moving_rows(with_gradients(op), on_mesh(x, shape, axes), w)
    assert_trees_close(found, with_gradients(plain)(x, w))


@pytest.mark.cpu
def test_an_op_that_its_own_rules_call_is_cut_once():
    seen = []
    op, shapes = recording(lambda x, w: seen.append(x.shape) or times(x, w))
    batch = np.tile(x, (4, 1))
    found = without_moving_rows(with_gradients(op), on_mesh(batch, (4,), "a"), w)
    assert_trees_close(found, with_gradients(jnp.multiply)(batch, w))
    assert {*seen, *shapes} == {(8, 3)}


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("kind", "shape", "spec", "rows"),
    [
        (AxisType.Auto, (4,), ("a",), 1),
        (AxisType.Auto, (4,), (None, "a"), 1),
        (AxisType.Auto, (2, 2), ("a", "b"), 1),
        (AxisType.Explicit, (2, 2), ("a",), 8),
    ],
)
def test_grad_of_vmap_moves_no_rows_on_a_mesh(kind, shape, spec, rows):
    op, shapes = recording()
    batch, weight = on_mesh(xs, shape, *spec, kind=kind), on_mesh(w, shape, kind=kind)
    found = without_moving_rows(with_gradients(each(op)), batch, weight)
    assert_trees_close(found, with_gradients(jnp.multiply)(xs, w))
    assert set(shapes) == {(rows, 3)}


@pytest.mark.cpu
def test_rows_that_the_devices_do_not_divide_give_right_values():
    op, plain = KINDS["vjp"]
    found = with_gradients(lambda x, w: op(x[:6], w)[:5] + op(x[:5], w))(on_mesh(x, (4,), "a"), w)
    assert_trees_close(found, with_gradients(lambda x, w: 2 * plain(x[:5], w))(x, w))


@pytest.mark.cpu
def test_an_op_that_cannot_take_fewer_rows_warns_that_they_are_gathered():
    with pytest.warns(UserWarning, match="all the rows of op `few_rows`.*a tile has four rows"):
        found = jk.op(few_rows, batch_argnames="x")(on_mesh(x[:4], (4,), "a"), w)
    assert_trees_close(found, x[:4] * w)


@pytest.mark.cpu
def test_rows_that_share_a_key_draw_the_same_numbers_on_a_mesh_and_in_a_gradient():
    def noisy(x, w, key):
        return times(x, w) * jax.random.normal(key, x.shape)

    op, key = jk.op(noisy, batch_argnames="x"), jax.random.key(0)
    with pytest.warns(UserWarning, match="share a PRNG key"):
        assert_trees_close(op(on_mesh(x, (4,), "a"), w, key), noisy(x, w, key))
    found, expected = (with_gradients(each(lambda x, w, f=f: f(x, w, key))) for f in (op, noisy))
    assert_trees_close(found(xs, w), expected(xs, w))


@pytest.mark.cpu
def test_each_device_holds_one_gradient_of_a_large_weight():
    op, shapes = recording()
    batch = jax.ShapeDtypeStruct((4, 4, 2**17), np.float32, sharding=on_mesh(x, (4,), "a").sharding)
    text = with_gradients(each(op)).lower(batch, np.ones(2**17, np.float32)).compile().as_text()
    assert set(shapes) == {(4, 2**17)} and "all-gather" not in text
