"""Derived derivatives compose with JAX's other transformations, and with themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derived_support import assert_close, assert_same_derivatives, jit
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import normal, run_python

import jaxkern as jk

# A loop that overwrites its state, a weight that all threads read, and shared memory.
SOURCE = r"""
__global__ void ring(const float* x, const float* w, float gain, float* y, int steps) {
  __shared__ float posted[6];
  float s = x[threadIdx.x];
  for (int k = 0; k < steps; ++k) s = sinf(s * w[k]) + gain * s;
  posted[threadIdx.x] = s;
  __syncthreads();
  y[threadIdx.x] = s * posted[(threadIdx.x + 1) % 6];
}"""
cu = jk.Module(SOURCE)
x, xs, w, ws, gain = normal(6), normal(4, 6), normal(3), normal(4, 3), np.float32(0.4)


def ring(x, w, gain=gain):
    return cu.ring(1, 6)(x, w, gain, jk.out(x), 3)


def plain(x, w, gain=gain):
    for k in range(3):
        x = jnp.sin(x * w[k]) + gain * x
    return x * jnp.roll(x, -1)


def loss_of(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def gradient_of(f):
    return jax.grad(loss_of(f), (0, 1))


def assert_alike(transform, *args):
    assert_close(jit(transform(ring))(*args), jit(transform(plain))(*args), 1e-4)


def test_derivatives_need_no_jit():
    assert_close(gradient_of(ring)(x, w), jit(gradient_of(plain))(x, w))
    assert_close(jax.jvp(ring, (x, w), (x, w)), jax.jvp(jax.jit(plain), (x, w), (x, w)))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, 0)], ids=str)
def test_vmap_goes_inside_or_outside_and_shared_arguments_get_their_sums(axes, both_plans):
    def both_orders(f):
        outside = jax.vmap(jax.grad(loss_of(f), (0, 1, 2)), axes)
        inside = jax.grad(loss_of(jax.vmap(f, axes)), (0, 1, 2))
        return lambda *args: (outside(*args), inside(*args))

    many = (xs, ws, normal(4) / 2)
    args = [
        one if axis is None else all_
        for axis, one, all_ in zip(axes, (x, w, gain), many, strict=True)
    ]
    assert_alike(both_orders, *args)


def test_two_vmaps_may_map_different_arguments():
    assert_alike(lambda f: gradient_of(jax.vmap(jax.vmap(f, (0, None)), (None, 0))), xs, ws)


def test_scan_and_checkpoint_have_both_modes():
    def repeated(f):
        step = jax.checkpoint(lambda x, w: (jnp.tanh(f(x, w)), f(x, -w)))
        return lambda x, ws: lax.scan(step, x, ws)

    assert_same_derivatives(repeated(ring), repeated(plain), x, ws, tolerance=1e-4)


def test_a_linearized_launch_can_be_run_and_transposed():
    def transform(f):
        def run(x, w):
            y, linear = jax.linearize(f, x, w)
            return linear(x, w), jax.linear_transpose(linear, x, w)(y)

        return run

    assert_alike(transform, x, w)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_match(jacobian):
    assert_alike(lambda f: jacobian(f, (0, 1, 2)), x, w, gain)


SECOND_ORDERS = {
    "hessian": lambda f: jax.hessian(loss_of(f), (0, 1)),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(f, 1), 0),
    "reverse over forward": lambda f: gradient_of(lambda *at: jax.jvp(f, at, at)[1]),
    "grad of grad": lambda f: gradient_of(lambda x, w: gradient_of(f)(x, w)[1]),
}


@pytest.mark.parametrize("order", SECOND_ORDERS)
def test_second_derivatives_match(order):
    assert_alike(SECOND_ORDERS[order], x, w)


def test_an_op_with_no_rule_is_derived_and_passes_its_check():
    op = jk.op(lambda x, w: 2 * ring(x, w))
    assert_same_derivatives(op, lambda x, w: 2 * plain(x, w), x, w)
    op.check(x, w)


def test_a_rule_comes_first_and_a_lone_vjp_rule_gives_no_forward_mode():
    op = jk.op(lambda x: ring(x, w))
    op.defvjp(lambda x: (op(x), None), lambda _, g: (7 * g,))
    assert jax.grad(lambda x: op(x).sum())(x).tolist() == [7] * 6
    with pytest.raises((jk.Error, TypeError), match="jvp"):
        jax.jvp(op, (x,), (x,))


def test_launches_inside_a_rule_give_it_derivatives_of_its_own():
    op = jk.op(lambda x: ring(x, w))
    op.defvjp(lambda x: (op(x), x), lambda x, g: (g * ring(x, -w),))
    found = jit(jax.jacrev(jax.grad(lambda x: op(x).sum())))(x)
    assert_close(found, jit(jax.jacrev(plain))(x, -w))


@pytest.mark.cpu  # One GPU makes no mesh.
@pytest.mark.parametrize("how", ["shard_map", "unchecked shard_map", "explicit", "automatic"])
def test_a_replicated_weight_gets_the_gradient_of_all_shards(how):
    mesh = jax.make_mesh(
        (4,), ("a",), (AxisType.Auto if how == "automatic" else AxisType.Explicit,)
    )
    rows = jax.vmap(ring, (0, None))
    if "shard_map" in how:
        specs = {"in_specs": (P("a"), P()), "out_specs": P("a"), "check_vma": how == "shard_map"}
        rows = jax.shard_map(rows, mesh=mesh, **specs)
    args = jax.device_put((xs, w), (NamedSharding(mesh, P("a")), NamedSharding(mesh, P())))

    def observe(f):
        return jit(lambda *at: (gradient_of(f)(*at), jax.jvp(f, at, at)))

    with jax.set_mesh(mesh):
        compiled = observe(rows).lower(*args).compile()
        found = compiled(*args)
    assert how == "automatic" or "all-gather" not in compiled.as_text()
    assert_close(found, observe(jax.vmap(plain, (0, None)))(xs, w), 1e-4)


def test_a_gradient_can_be_exported_and_an_export_can_carry_its_vjp():
    def stored(function, **settings):
        export = jax.export.export(jax.jit(function), disabled_checks=jk.export_checks())
        return jax.export.deserialize(export(x, w).serialize(**settings)).call

    wanted = jit(gradient_of(plain))(x, w)
    assert_close(stored(gradient_of(ring))(x, w), wanted)
    assert_close(gradient_of(stored(ring, vjp_order=1))(x, w), wanted)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100"])
def test_derivatives_for_a_gpu_can_be_made_without_one(arch):
    """From sm_100 on, PTX does not say which registers hold floats."""
    with jk.options(arch=arch):
        traced = jax.jit(SECOND_ORDERS["hessian"](ring)).trace(x, w)
        assert "jaxkern_launch" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_second_process_finds_the_derivation_in_the_cache(tmp_path):
    program = """
        import sys, jax, numpy as np, jaxkern as jk
        cu, x = jk.Module(sys.argv[1]), np.float32([1, 2, 3, 4, 5, 6]) / 4
        gradient = jax.grad(lambda x: cu.ring(1, 6)(x, x, 0.5, jk.out(x), 3).sum())
        print(*jax.jit(gradient)(x).tolist())
        print("libnvrtc" in open("/proc/self/maps").read() and jax.default_backend() == "cpu")
    """

    def run():
        result = run_python(program, SOURCE, env={"JAXKERN_CACHE_DIR": str(tmp_path)})
        gradient, has_compiled = result.stdout.splitlines()
        files = {path: path.stat().st_ino for path in tmp_path.rglob("*")}
        return np.float32(gradient.split()), has_compiled, files

    (first, _, written), (second, has_compiled, kept) = run(), run()
    assert has_compiled == "False" and written and kept == written
    wanted = jit(jax.grad(lambda x: plain(x, x, 0.5).sum()))(np.float32([1, 2, 3, 4, 5, 6]) / 4)
    assert_close((first, second), (wanted, wanted))
