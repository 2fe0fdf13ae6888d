"""Launches and ops on several devices and hosts: right values, and no gathering."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sample_ops import assert_trees_close, make_cube, make_product, plain_cube, times
from support import normal, run_python

import jaxkern as jk

pytestmark = pytest.mark.cpu  # One GPU makes no mesh.

x, w, xs = normal(8, 3) / 2, normal(3) / 2, normal(4, 4, 3) / 2
KINDS = {
    "vjp": (lambda **options: make_cube("vjp", **options), plain_cube),
    "both": (lambda **options: make_cube("vjp", "jvp", "reference", **options), plain_cube),
    "transposes": (make_product, jnp.multiply),
}


def mesh_of(shape, kind=AxisType.Explicit):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape))


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def with_gradients(f):
    def loss(x, w):
        y = f(x, w)
        return jnp.sum(jnp.sin(y)), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def run_without_gathering(function, *args):
    compiled = function.lower(*args).compile()
    text = compiled.as_text()
    assert "jaxkern" in text
    assert "all-gather" not in text and "all-to-all" not in text
    return compiled(*args)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_replicated_weight_gets_its_summed_gradient_under_shard_map(kind, check_vma):
    make, plain = KINDS[kind]
    mesh = mesh_of((4,))
    specs = {"in_specs": (P("a"), P()), "out_specs": P("a"), "check_vma": check_vma}
    mapped = with_gradients(jax.shard_map(make(), mesh=mesh, **specs))
    found = run_without_gathering(mapped, put(x, mesh, "a"), put(w, mesh))
    assert_trees_close(found, with_gradients(plain)(x, w))


@pytest.mark.parametrize("kind", KINDS)
def test_derivatives_taken_inside_shard_map_match_plain_jax(kind):
    make, plain = KINDS[kind]
    mesh = mesh_of((4,))

    def run(f):
        def local(x, w):
            (dx, dw), y = with_gradients(f)(x, w)
            return dx + (y if kind == "vjp" else jax.jvp(f, (x, w), (x, w))[1]), dw

        mapped = jax.shard_map(local, mesh=mesh, in_specs=(P("a"), P()), out_specs=(P("a"), P()))
        return jax.jit(mapped)(put(x, mesh, "a"), put(w, mesh))

    assert_trees_close(run(make()), run(plain))


@pytest.mark.parametrize("function", [times, make_cube("vjp"), make_product()])
def test_shard_map_knows_that_an_output_varies(function):
    mesh = mesh_of((4,))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(P("a"), P()), out_specs=P())
    with pytest.raises(ValueError, match="out_specs"):
        jax.jit(mapped)(put(x, mesh, "a"), put(w, mesh))


@pytest.mark.parametrize(
    ("kind", "shape", "spec"),
    [
        *((kind, (2, 2), ("a", "b")) for kind in KINDS),
        ("vjp", (4,), ("a",)),
        ("both", (2, 2), (None, ("a", "b"))),
    ],
)
def test_explicit_meshes_partition_vmapped_axes(kind, shape, spec):
    make, plain = KINDS[kind]
    mesh = mesh_of(shape)

    def nested(f):
        return with_gradients(jax.vmap(jax.vmap(f, (0, None)), (0, None)))

    sharded = put(xs, mesh, *spec)
    found = run_without_gathering(nested(make()), sharded, put(w, mesh))
    assert_trees_close(found, nested(plain)(xs, w))
    assert found[1].sharding.is_equivalent_to(sharded.sharding, 3)


def test_a_bare_launch_is_partitioned_along_any_vmapped_axis():
    mesh = mesh_of((4,))
    mapped = jax.jit(jax.vmap(times, (1, 0)))
    found = run_without_gathering(mapped, put(xs, mesh, None, "a"), put(xs[0], mesh, "a"))
    assert_trees_close(found, (xs * xs[0]).swapaxes(0, 1))


@pytest.mark.parametrize(
    ("kind", "shape", "axes"),
    [*((kind, (2, 2), "b") for kind in KINDS), ("vjp", (4,), "a"), ("both", (2, 2), ("a", "b"))],
)
def test_batch_argnames_are_partitioned_and_other_cotangents_summed(kind, shape, axes):
    make, plain = KINDS[kind]
    mesh = mesh_of(shape)
    function = with_gradients(make(batch_argnames="x"))
    found = run_without_gathering(function, put(x, mesh, axes), put(w, mesh))
    assert_trees_close(found, with_gradients(plain)(x, w))


def test_an_op_and_its_rules_see_one_shard_also_outside_jit():
    shapes = []

    @jk.op(batch_argnames=("x", "y"))
    def mix(x, y, a):
        shapes.append(x.shape)
        return a * times(x, y)

    def backward(residuals, g):
        x, y, a = residuals
        shapes.append(g.shape)
        return a * g * y, jnp.zeros(y.shape), jnp.vdot(g, x * y)

    mix.defvjp(lambda *args: (mix(*args), args), backward)
    mesh = mesh_of((4,))
    assert_trees_close(mix(put(x, mesh, "a"), x, 2.0), 2 * x * x)
    with jax.set_mesh(mesh):
        found = jax.grad(lambda *args: mix(*args).sum(), (0, 1, 2))(put(x, mesh, "a"), x, 2.0)
    assert_trees_close(found, (2 * x, 0 * x, np.sum(x * x)))
    assert set(shapes) == {(2, 3)}


@pytest.mark.parametrize("kind", KINDS)
def test_vmap_and_batch_argnames_share_a_mesh(kind):
    make, plain = KINDS[kind]
    mesh = mesh_of((2, 2))
    function = with_gradients(jax.vmap(make(batch_argnames="x"), (0, None)))
    args = put(xs, mesh, "a", "b"), put(w, mesh)
    gathers = jax.__version_info__ < (0, 11)  # There, vmap of a shard_map loses its sharding.
    found = function(*args) if gathers else run_without_gathering(function, *args)
    assert_trees_close(found, with_gradients(plain)(xs, w))


def test_any_other_sharded_axis_raises_and_names_shard_map():
    mesh = mesh_of((2, 2))
    square, row = normal(4, 4), normal(4)
    rows = make_cube("vjp", batch_argnames="x")
    for function, x_spec, w_spec in [
        (times, ("a",), ()),
        (make_cube("vjp"), ("a",), ()),
        (jax.vmap(times, (0, None)), (None, "a"), ()),
        (rows, (None, "a"), ()),
        (rows, ("a", "b"), ()),
        (rows, ("a",), ("a",)),
    ]:
        with pytest.raises(jk.ArgumentError, match=r"`[xw]` is sharded(.|\n)*shard_map"):
            function(put(square, mesh, *x_spec), put(row, mesh, *w_spec))


def test_batch_argnames_and_outputs_must_share_their_rows():
    with pytest.raises(jk.ArgumentError, match=r"`w` is float32\[3\] and `x` is float32\[8,3\]"):
        make_cube(batch_argnames=("x", "w"))(x, w)
    with pytest.raises(jk.ArgumentError, match=r"`output` is float32\[\].*\n.*share their axis 0"):
        jk.op(lambda x: x.sum(), batch_argnames="x")(x)


@pytest.mark.parametrize("kind", KINDS)
def test_automatic_meshes_give_right_values(kind):
    make, plain = KINDS[kind]
    mesh = mesh_of((2, 2), AxisType.Auto)
    op = make(batch_argnames="x")
    function = with_gradients(lambda x, w: op(x, w) + jax.vmap(op, (0, None))(x, w))
    found = function(put(xs, mesh, "a", "b"), put(w, mesh))
    assert_trees_close(found, with_gradients(lambda x, w: 2 * plain(x, w))(xs, w))


def test_two_processes_compute_a_data_parallel_gradient():
    code = """
        import sys
        import jax
        import numpy as np

        port, rank, folder = sys.argv[1:]
        sys.path.insert(0, folder)
        from sample_ops import make_cube, times  # Neither this nor jaxkern starts a backend.

        jax.config.update("jax_num_cpu_devices", 2)
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
        with jax.set_mesh(mesh := jax.make_mesh((4,), ("a",))):
            x, w = np.arange(24, dtype=np.float32).reshape(8, 3) / 8, np.float32([1, 2, 3])
            sharding = jax.NamedSharding(mesh, jax.P("a"))
            rows = jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            cube = make_cube("vjp", batch_argnames="x")
            loss = lambda x, w: cube(x, w).sum() + jax.vmap(cube, (0, None))(x[:, None], w).sum()
            dx, dw = jax.jit(jax.grad(loss, (0, 1)))(rows, w)
        np.testing.assert_allclose(dw, 2 * (x**3).sum(0), rtol=1e-6)
        for shard in dx.addressable_shards:
            np.testing.assert_allclose(shard.data, (6 * x**2 * w)[shard.index], rtol=1e-6)

        # On an automatic mesh, with a derived gradient and a batch that four do not divide.
        automatic = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
        sharding = jax.NamedSharding(automatic, jax.P("a"))
        rows = jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        step = jax.jit(jax.grad(lambda w, x: jax.vmap(times, (0, None))(x[:5], w).sum()))
        assert "all-gather" not in step.lower(w, rows).compile().as_text()
        np.testing.assert_allclose(step(w, rows).addressable_data(0), x[:5].sum(0), rtol=1e-6)
        print("shards", len(dx.addressable_shards), "of", jax.device_count())
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run(rank):
        env = {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
        return run_python(code, port, rank, Path(__file__).parent, env=env).stdout

    with ThreadPoolExecutor(2) as pool:
        assert all("shards 2 of 4" in output for output in pool.map(run, range(2)))


@pytest.mark.parametrize("kind", KINDS)
def test_batch_argnames_are_differentiated_inside_a_partly_manual_shard_map(kind):
    make, plain = KINDS[kind]
    with jax.set_mesh(mesh := mesh_of((2, 2))):
        mapped = jax.shard_map(
            make(batch_argnames="x"), in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"}
        )
        found = jax.jit(with_gradients(mapped))(put(x, mesh, ("a", "b")), put(w, mesh))
    assert_trees_close(found, with_gradients(plain)(x, w))
