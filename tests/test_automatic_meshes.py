"""With `jit` and a `NamedSharding` on an automatic mesh, each device computes only its own part."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derived_support import assert_close, jit
from fft_support import light, signal
from jax import P
from jax.sharding import AxisType, NamedSharding
from support import normal

import jaxkern as jk
from jaxkern.fft import Load, Store, _splitting
from jaxkern.fft._spec import Spec

pytestmark = pytest.mark.cpu  # One GPU makes no mesh: test_shards.py runs its side.

cu = jk.Module(r"""
__global__ void dense(const float* x, const float* w, float gain, float* y) {
  float sum = 0;
  for (int k = 0; k < 3; ++k) sum += x[k] * w[3 * k + threadIdx.x];
  y[threadIdx.x] += gain * tanhf(sum);
}
__global__ void take(const int* at, const float* table, float* y) { *y = 2 * table[*at - 1]; }
template <class T> __device__ T wave(T x, T a) { return a * sin(x); }
""")
wave = jk.elementwise(cu.wave)
W = normal(3, 3)


def dense(x, w, gain=0.5):
    return cu.dense(1, 3)(x, w, gain, jk.out(x, fill=1))


def plain(x, w, gain=0.5):
    return 1 + gain * jnp.tanh(x @ w)


def mesh_of(*shape, kinds=(AxisType.Auto,) * 2):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], kinds[: len(shape)])


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def with_gradients(f):
    def observe(*args):
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back(jnp.cos(y))

    return observe


def split_run(function, *args, **settings):
    """The result, and the shape of the first result of each of our calls on one device."""
    compiled = jit(function, **settings).lower(*args).compile()
    text = compiled.as_text()
    assert not re.search(r" all-(gather|to-all)\(", text)
    shapes = re.findall(r'= \(?\w+\[1,([\d,]+)\].*custom_call_target="jaxkern', text)
    return compiled(*args), [tuple(map(int, shape.split(","))) for shape in shapes]


def on_one_device(function, *args):
    return jit(function)(*map(np.asarray, args))


@pytest.mark.parametrize(
    ("shape", "spec", "rows"), [((4,), "a", 2), ((2, 2), "b", 4), ((2, 2), ("a", "b"), 2)], ids=str
)
def test_a_vmapped_axis_is_split_forward_and_backward(shape, spec, rows):
    def layer(f):
        return with_gradients(jax.vmap(f, (0, None, None)))

    args = put(normal(8, 3), mesh_of(*shape), spec), W, np.float32(0.7)
    found, shapes = split_run(layer(dense), *args)
    assert_close(found, on_one_device(layer(plain), *args))
    assert [shape[0] for shape in shapes] == [rows, rows]
    assert found[0].sharding.is_equivalent_to(args[0].sharding, 2)


def test_nested_axes_may_have_different_operands_and_mesh_axes(both_plans):
    def ensemble(f):
        return with_gradients(jax.vmap(jax.vmap(f, (1, None)), (None, 0)))

    mesh = mesh_of(2, 2)
    args = put(normal(3, 6), mesh, None, "a"), put(normal(8, 3, 3), mesh, "b")
    found, shapes = split_run(ensemble(dense), *args)
    assert_close(found, on_one_device(ensemble(plain), *args))
    assert shapes[0] == (4, 3, 3)


def test_an_inout_keeps_its_values_in_a_loop_and_its_operand_too():
    def step(y, x):
        return jax.vmap(lambda x, y: cu.dense(1, 3)(x, W, 1.0, jk.inout(y)))(x, y), y

    mesh, xs, y = mesh_of(4), normal(2, 8, 3), normal(8, 3)
    args = put(y, mesh, "a"), put(xs, mesh, None, "a")
    (last, before), _ = split_run(lambda y, xs: jax.lax.scan(step, y, xs), *args)
    assert_close((last, before[0]), (y + np.tanh(xs @ W).sum(0), y))


@pytest.mark.parametrize("rows", [2, 5, 7])
def test_a_kernel_never_runs_on_the_padding_of_uneven_shards(rows, both_plans):
    """The index 0 would fault, be it a row that was cut off or the zeros that XLA pads with."""
    mesh, table = mesh_of(4), normal(8)
    at = np.where(np.arange(8) < rows, np.arange(1, 9), 0).astype(np.int32)

    def loss(table, at):
        at = jax.lax.with_sharding_constraint(at[:rows], NamedSharding(mesh, P("a")))
        return jax.vmap(lambda at: cu.take(1, 1)(at, table, jk.out(())))(at[:, None]).sum()

    found, shapes = split_run(jax.value_and_grad(loss), table, put(at, mesh, "a"))
    assert_close(found, (2 * table[:rows].sum(), np.where(at, 2, 0).astype(np.float32)))
    assert shapes[0][0] == -(-rows // 4)


def test_an_axis_of_one_example_may_be_sharded():
    """Every device but the first then holds padding, which must not spread to the operands."""
    mesh, table = mesh_of(4), normal(4)
    take = jax.vmap(jax.vmap(lambda at: cu.take(1, 1)(at, table, jk.out(1))))
    spread = jit(
        lambda at: jax.lax.with_sharding_constraint(take(at), NamedSharding(mesh, P("a"))).sum(0)
    )
    assert_close(spread(put(np.int32([[[1], [2], [3], [4]]]), mesh)), 2 * table[:, None])


def test_a_mesh_may_come_from_in_shardings_alone():
    sharding = NamedSharding(mesh_of(4), P("a"))
    x = normal(8, 3)
    found, shapes = split_run(jax.vmap(lambda x: wave(dense(x, W), x)), x, in_shardings=sharding)
    assert_close(found, x * jnp.sin(plain(x, W)))
    assert [shape[0] for shape in shapes] == [2, 2]


@pytest.mark.parametrize("outer", ["explicit", "manual"])
def test_automatic_axes_are_split_beside_others(outer):
    def layers(f):
        mapped = jax.vmap(jax.vmap(f, (0, None)), (0, None))
        if outer == "manual":
            mapped = jax.shard_map(
                mapped, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"}
            )
        return with_gradients(mapped)

    kind = AxisType.Explicit if outer == "explicit" else AxisType.Auto
    with jax.set_mesh(mesh := mesh_of(2, 2, kinds=(kind, AxisType.Auto))):
        args = put(normal(2, 8, 3), mesh, "a", "b"), put(W, mesh)
        found, shapes = split_run(layers(dense), *args)
        assert_close(found, jit(layers(plain))(*args))
    assert shapes[0] == (4, 3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_holds_one_gradient_of_a_shared_weight(kind):
    def gradient(f):
        return jax.grad(lambda w, x: jax.vmap(f, (0, None))(x, w).sum())

    with jax.set_mesh(mesh := mesh_of(4, kinds=(kind,))):
        args = put(W, mesh), put(normal(64, 3), mesh, "a")
        found, shapes = split_run(gradient(dense), *args)
    assert_close(found, on_one_device(gradient(plain), *args))
    assert shapes == [(1, 9) if kind is AxisType.Auto else (9,)]


def test_what_a_kernel_indexes_is_gathered_and_the_batch_is_not():
    mesh, x, table = mesh_of(2, 2), np.int32([[4], [1], [2], [3]]), normal(4)
    take = jax.vmap(lambda at, table: cu.take(1, 1)(at, table, jk.out(())), (0, None))
    args = put(x, mesh, "a"), put(table, mesh, "b")
    compiled = jit(take).lower(*args).compile()
    assert re.findall(r"(\w+\[.*\])\S* all-gather\(", compiled.as_text()) == ["f32[4]"]
    assert_close(compiled(*args), 2 * table[x[:, 0] - 1])


@pytest.mark.parametrize(
    ("shapes", "specs"),
    [
        (((8,), ()), (P(("a", "b")), P())),
        (((6, 12), (12,)), (P("a", "b"), P("b"))),
        (((4, 1, 6), (4, 3, 1)), (P("b", None, "a"), P("b"))),
    ],
    ids=str,
)
def test_an_elementwise_function_is_split_along_any_axis(shapes, specs):
    mesh = mesh_of(2, 2)
    args = [put(normal(*shape), mesh, *spec) for shape, spec in zip(shapes, specs, strict=True)]
    found, (shape,) = split_run(with_gradients(wave), *args)
    assert_close(found, on_one_device(with_gradients(lambda x, a: a * jnp.sin(x)), *args))
    assert np.prod(shape) == found[0].size / 4


@pytest.mark.parametrize(
    ("name", "options"),
    [("fft", {"axis": 0}), ("rfft", {"n": 10, "norm": "ortho"}), ("irfftn", {"axes": (1, 2)})],
)
def test_the_batch_axes_of_a_transform_are_split_forward_and_backward(name, options):
    def transform(module):
        return with_gradients(lambda x: getattr(module, name)(x, **options))

    x = signal(4, 4, 6, dtype=np.float32 if name == "rfft" else np.complex64) / 8
    spec = (None, "a", "b") if name == "fft" else (("a", "b"),)
    found, _ = split_run(transform(jk.fft), put(x, mesh_of(2, 2), *spec))
    assert_close(found, on_one_device(transform(jnp.fft), x))


def test_an_explicit_mesh_splits_a_transforms_batch_too():
    def transforms(module):
        return with_gradients(lambda x: module.irfft(jax.vmap(module.rfft)(x) ** 2))

    x = normal(4, 6) / 4
    with jax.set_mesh(mesh := mesh_of(4, kinds=(AxisType.Explicit,))):
        found, _ = split_run(transforms(jk.fft), put(x, mesh, "a"))
    assert_close(found, jit(transforms(jnp.fft))(x))


def test_a_vmapped_transform_with_callbacks_is_split():
    def power(x, a):
        return jk.fft.rfft(Load(light.scaled, x, a), store=Store(light.power, jk.out(5)))

    x = normal(8, 8) / 4
    found, shapes = split_run(jax.vmap(power, (0, None)), put(x, mesh_of(4), "a"), np.float32(2))
    assert_close(found, abs(jnp.fft.rfft(2 * x)) ** 2)
    assert shapes == [(2, 8), (2, 5)]


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("fft", (1,)), ("ifft", (131,)), ("rfftn", (17, 48)), ("irfftn", (3, 7)), ("irfft", (8,))],
)
def test_the_transform_made_of_products_is_numpys(name, lengths):
    x = signal(2, 5, 6, dtype=np.float32 if name == "rfftn" else np.complex64)
    spec = Spec(name, x.shape, x.dtype, lengths, "ortho")
    numpys = getattr(np.fft, name.removesuffix("n") + "n")
    found = jit(lambda x: _splitting.with_products(spec, x))(x)
    assert_close(found, numpys(x, lengths, range(-len(lengths), 0), "ortho").astype(found.dtype))
