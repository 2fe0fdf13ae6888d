"""Launches outside `jit`: a repeated one only dispatches, and a changing number compiles once."""

import contextlib
import dataclasses
import functools
import gc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cuda_hlo

import jaxkern as jk
from jaxkern._launch import call, lowering

SOURCE = r"""
template <class T> __global__ void bits(T a, unsigned char* y) { memcpy(y, &a, sizeof a); }
__global__ void scale(const float* x, float a, float* y) { y[threadIdx.x] = a * x[threadIdx.x]; }
__global__ void root(const float* x, float* y) { y[threadIdx.x] = 1 / sqrtf(x[threadIdx.x]); }
__global__ void minus(const float* a, const float* b, float* y) { y[0] += a[0] - b[0]; }
__global__ void mixed(const float* x, double a, int n, float b, float* y) {
  y[threadIdx.x] = float((a - 1) * 0x1p40) * x[threadIdx.x] * n + b;
}
struct Step { float dt; int flag : 3; double t; float w[2]; };
__global__ void step(Step s, float* y) { y[0] = s.dt + s.flag + s.t + s.w[s.flag & 1]; }
struct Wide { float w[32]; };
__device__ __noinline__ float pick(const Wide* wide, int i) { return wide->w[i]; }
__global__ void wide(const __grid_constant__ Wide wide, int i, float* y) { y[0] = pick(&wide, i); }
__global__ void untidy(float* y, float* spare) { y[0] = 1, spare[0] = nanf(""); }
__constant__ float gain;
__global__ void amplified(float* y) { y[0] = gain; }
__global__ void version(int* y) { y[0] = __CUDA_ARCH__; }
"""
cu = jk.Module(SOURCE)
X = np.arange(1, 5, dtype=np.float32)


@pytest.fixture
def lowered(monkeypatch):
    """The launches that are lowered during the test, each of which costs a compilation."""
    seen, lower = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *args: (seen.append(args[3]), lower(*args))[1])
    return seen


@pytest.fixture
def bound(monkeypatch):
    """An entry for each call whose arguments are checked and bound."""
    seen, prepare = [], call.prepare
    monkeypatch.setattr(call, "prepare", lambda *args: (seen.append(1), prepare(*args))[1])
    return seen


def scale(x, a):
    return cu.scale(1, len(x))(x, a, jk.out(x))


def bits(ctype, value, size):
    return np.asarray(cu.bits[ctype](1, 1)(value, jk.out(size))).tobytes()


def test_a_repeated_call_is_bound_once(bound):
    @dataclasses.dataclass
    class Step:
        dt: float
        flag: int
        t: float
        w: tuple

    cu = jk.Module(SOURCE)  # The shared one remembers the calls of other tests.
    for i in range(3):
        x = jnp.asarray(X + i)
        assert_array_equal(cu.scale(1, 4)(x, 2.0, jk.out(x)), 2 * x)
        assert_array_equal(cu.scale(threads=4, block=4)(y=jk.out(4), a=3, x=X + i), 3 * x)
        assert cu.minus(1, 1)(x, x + 1, jk.out(1, fill=5)) == 4
        assert cu.step((1, 1), 1)(Step(1.0, 1, 4.0, (0, 8)), jk.inout(x))[0] == 14
        assert cu.amplified(1, 1, symbols={"gain": x[0]})(jk.out(1)) == x[0]
    assert len(bound) == 5


@pytest.mark.parametrize(
    ("ctype", "dtype", "values"),
    [
        ("float", "float32", [0.1, 0.2, 0.0, -0.0, 3, 2**53 + 2**29 + 1, 1e-42, np.inf, 0.3, 0.1]),
        ("double", "float64", [0.1, 1 + 2**-52, 1e300, -1e-310, -0.0, np.float64(0.7), np.nan, 2]),
        ("long long", "int64", [1, 2**62 + 1, -(2**63), np.int64(-5), True, 0, 7]),
        ("int", "int32", [1, 2**31 - 1, 0, -(2**31), 2**24 + 1, np.uint8(9), np.int64(-5), True]),
        ("unsigned", "uint32", [1, 2**32 - 1, 0, np.uint8(9), 2**31]),
        ("short", "int16", [1, -2, 2**15 - 1, 0]),
        ("bool", "bool", [True, False, 1, 0, np.True_]),
        (jnp.bfloat16, jnp.bfloat16, [0.1, 0.2, 3, -1e30]),
        (jnp.complex128, "complex128", [0.1j, 0.3 + 1e300j, 2.5, -0.0j]),
    ],
)
def test_a_changing_number_arrives_whole_and_compiles_once(lowered, ctype, dtype, values):
    for value in values * 2:
        want = np.array(value).astype(dtype).tobytes()
        assert bits(ctype, value, len(want)) == want, value
    assert len(lowered) <= 2


@pytest.mark.parametrize("x64", [False, True])
def test_changing_numbers_are_not_bound_again(bound, lowered, x64):
    class Step(NamedTuple):
        dt: float
        flag: int
        t: float
        w: list

    module, x = jk.Module(SOURCE), jnp.asarray(X)
    with jax.enable_x64(x64):
        for i in range(1, 20):
            assert_array_equal(module.scale(1, 4)(x, i / 4, jk.out(x)), X * i / 4)
            got = module.mixed(1, 4)(x, 1 + i * 2**-40, b=0.5 * i, n=i, y=jk.out(x))
            assert_array_equal(got, i * i * X + 0.5 * i)
            got = module.bits["int"](1, 1)(2**24 + i, jk.out(4))
            assert np.asarray(got).view(np.int32) == 2**24 + i
            step = Step(0.5 * i, 1, 2.0 * i, [0.5, 8.0 * i])
            assert module.step(1, 1)(step, jk.out(1)) == 10.5 * i + 1
    assert len(bound) == len(lowered) == 8


def test_a_number_that_had_been_fixed_may_start_to_change():
    x = jnp.asarray(X)
    for n, b in [(1, 1.0), (1, 2.0), (1, 3.0), (2, 3.0), (3, 4.0), (1, 1.0), (1, 5.0)]:
        assert_array_equal(cu.mixed(1, 4)(x, 1 + 2**-40, n, b, jk.out(x)), n * X + b)
    for flag, dt in [(0, 1.0), (0, 2.0), (1, 2.0), (1, 3.0), (2, 4.0), (0, 5.0)]:
        step = {"dt": dt, "flag": flag, "t": 0, "w": (10, 20)}
        assert cu.step(1, 1)(step, jk.out(1)) == dt + flag + 10 + 10 * (flag & 1)


@pytest.mark.parametrize(
    ("ctype", "size", "good", "bad", "message"),
    [
        ("float", 4, [1.5, 2.5, 3.5], 1e39, "it would become inf"),
        ("float", 4, [1.5, 2.5, 3.5], 1e-60, "it would become 0"),
        ("int", 4, [1, 2, 3], 2**31, "does not fit in -2147483648 to 2147483647"),
        ("int", 4, [1, 2, 3], -(2**31) - 1, "does not fit in -2147483648"),
        ("int", 4, [*np.arange(3)], np.int64(2**32 + 1), "does not fit in -2147483648"),
        ("int", 4, [1, 2, 3], 2.0, "Pass an integer"),
        ("unsigned", 4, [1, 2, 3], -1, "does not fit in 0 to"),
        ("bool", 1, [0, 1, 1], 2, "does not fit in 0 to 1"),
        pytest.param("float", 4, [1, 2, 3], 10**400, "does not fit in any float", id="huge"),
    ],
)
def test_a_changing_number_is_still_checked(ctype, size, good, bad, message):
    for value in good:
        bits(ctype, value, size)
    with pytest.raises(jk.ArgumentError, match=message):
        bits(ctype, bad, size)


def test_what_only_equals_a_remembered_call_is_still_checked():
    x = jnp.asarray(X)
    for grid in (1, (1, 1)):
        cu.scale(grid, 4)(x, 2.0, jk.out(x))
    for grid in (1.0, True, (1.0, 1)):
        with pytest.raises(jk.LaunchError, match="takes ints"):
            cu.scale(grid, 4)
    for wrong in (x.astype(jnp.int32), X.astype(np.float64), jk.inout(x), jax.new_ref(x)):
        with pytest.raises(jk.ArgumentError):
            cu.scale(1, 4)(wrong, 2.0, jk.out(x))


def test_an_array_that_was_given_twice_does_not_stand_for_both_later():
    one, two = jnp.ones(1), jnp.full(1, 2.0, jnp.float32)
    for a, b in [(one, one), (one, two), (two, one), (two, two)]:
        assert cu.minus(1, 1)(a, b, jk.inout(a)) == 2 * a - b
        assert cu.minus(1, 1)(y=jk.inout(a), b=b, a=a) == 2 * a - b


def test_values_that_are_read_on_the_host_are_read_at_each_call():
    for i in range(3):
        step = {"dt": jnp.float32(i), "flag": 0, "t": np.array(2.0 * i), "w": X[:2] * i}
        assert cu.step(1, 1)(step, jk.out(1)) == 4 * i
        assert cu.amplified(1, 1, symbols={"gain": i})(jk.out(1)) == i


def test_a_changing_fill_compiles_once(lowered):
    x = jnp.asarray(X)
    for fill in [0, 1, 2.5, 0, 3, 2.5]:
        assert cu.minus(1, 1)(x, x, jk.out(2, fill=fill)).tolist() == [fill, fill]
    assert len(lowered) == 2


def test_a_kernel_that_cannot_load_its_numbers_still_gets_each():
    for i in range(4):
        assert cu.wide(1, 1)({"w": [0.0] * 31 + [1.0 * i]}, 31, jk.out(1)) == i


def test_a_loaded_kernel_takes_changing_numbers(lowered):
    kernel, x = jk.load(cu.scale.ptx)[cu.scale.symbol], jnp.asarray(X)
    for a in np.float32([1, 2, 3, 4]):
        assert_array_equal(kernel(1, 4)(x, a, jk.out(x)), a * X)
    assert len(lowered) == 2


def test_changing_numbers_respect_the_transfer_guard():
    x = jnp.asarray(X[:3])
    with jax.transfer_guard_host_to_device("disallow"):
        results = [scale(x, a) for a in (1.0, 2.0, 3.0)]
    assert_array_equal(results, np.outer([1, 2, 3], X[:3]))


def test_changing_numbers_are_not_copied_to_the_device(monkeypatch):
    operands, jitted = [], call._jitted

    def watched(*args):
        function = jitted(*args)
        return lambda *values: (operands.append(values), function(*values))[1]

    monkeypatch.setattr(call, "_jitted", watched)
    module = jk.Module(SOURCE + "// watched")
    for device in jax.local_devices()[::-1]:
        x = jax.device_put(X, device)
        for i in range(1, 5):
            got = module.mixed(1, 4)(x, 1 + i * 2**-40, i, -0.1 * i, jk.out(x))
            assert_array_equal(got, i * i * X + np.float32(-0.1 * i))
        assert [operand.devices() for operand in operands[-1]] == [{device}] * 17


def test_changing_numbers_leave_a_result_uncommitted_and_outlive_deleted_arrays():
    for a in (1.5, 2.5, 3.5, 4.5):
        got = scale(jnp.asarray(X), a)
        assert_array_equal(got, a * X)
        assert not got.committed
        for array in jax.live_arrays():
            if (array.shape, array.dtype) == ((1,), np.uint8):
                array.delete()


def test_a_changing_float_compiles_once_under_an_eager_vmap_or_grad(both_plans, lowered):
    module, xs = jk.Module(SOURCE), np.stack([X, -X])

    def mixed(x, i):
        return module.mixed(1, 4)(x, 1 + i * 2**-40, 2, 0.5 * i, jk.out(x))

    for i in range(1, 5):
        assert_array_equal(jax.vmap(lambda x, i=i: mixed(x, i))(xs), 2 * i * xs + 0.5 * i)
    assert len(lowered) == 2
    for i in range(1, 5):
        before = len(lowered)
        assert_array_equal(jax.grad(lambda x, i=i: mixed(x, i).sum())(X), np.full(4, 2 * i))
        assert_array_equal(jax.grad(lambda x, i=i: scale(x, 0.5 * i).sum())(X), np.full(4, i / 2))
        assert i <= 2 or len(lowered) == before


def test_changing_numbers_arrive_when_checked_and_on_a_mesh(both_plans):
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    for context in (lambda: jk.options(checked=True), lambda: jax.set_mesh(mesh)):
        with context():
            x = jnp.asarray(X)
            for i in range(1, 4):
                got = cu.mixed(1, 4)(x, 1 + i * 2**-40, i, 0.5, jk.out(x))
                assert_array_equal(got, i * i * X + 0.5)
                assert_array_equal(scale(x, 0.5 * i), 0.5 * i * X)


def test_a_remembered_call_follows_the_options(monkeypatch):
    def compiled_for():
        with jax.default_device(jax.devices("cpu")[0]):
            cu.version(1, 1)(jk.out(()))
        return targets[-1]

    targets, prepare = [], call.prepare
    monkeypatch.setattr(call, "prepare", lambda *a: (targets.append(jk.device()), prepare(*a))[1])
    assert compiled_for() == jk.device()
    with jk.options(arch="sm_86"):
        assert compiled_for().arch == "sm_86"
    monkeypatch.setenv("JAXKERN_ARCH", "sm_89")
    assert compiled_for().arch == "sm_89"


def test_only_a_launch_that_is_traced_into_a_program_may_be_specialised(lowered):
    module, x = jk.Module(SOURCE), jnp.asarray(X)

    def launch(x):
        return module.scale(1, 4)(x, 2.0, jk.out(x))

    with jk.options(specialize=True):
        launch(x), jax.vmap(launch)(x[None]), jax.jvp(launch, [x], [x])
        assert len(lowered) >= 2 and not any(each.specialize for each in lowered)
        for program in (lambda: launch(x), lambda: jax.vmap(launch)(x[None])):
            lowered.clear()
            jax.jit(program)()
            assert [each.specialize for each in lowered] == [True]


def test_a_module_keeps_a_bounded_number_of_programs_and_frees_them(monkeypatch):
    monkeypatch.setattr(call, "MOST_PROGRAMS", 3)
    client, x = jax.devices()[0].client, jnp.asarray(X)
    gc.collect()
    before, module = len(client.live_executables()), jk.Module(SOURCE)
    for grid in range(1, 13):
        module.scale(grid, 4)(x, 1.0, jk.out(x))
    for a in (2.0, 3.0):
        module.scale(12, 4)(x, a, jk.out(x))
    gc.collect()
    assert before < len(client.live_executables()) <= before + 6
    del module
    gc.collect()
    assert len(client.live_executables()) <= before


def test_a_remembered_call_keeps_no_array_alive():
    def count():  # But for the bytes that spell changing numbers, which a process makes once.
        gc.collect()
        return sum((array.shape, array.dtype) != ((1,), np.uint8) for array in jax.live_arrays())

    before = count()
    for a in (1.0, 2.0, 3.0):
        scale(jnp.ones(7), a)
    assert count() <= before


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(f))])
@pytest.mark.parametrize(("kind", "bad"), [("nan", -1), ("inf", 0)])
def test_debug_nans_and_infs_name_the_kernel(wrap, kind, bad):
    root, x = wrap(lambda x: cu.root(1, x.size)(x, jk.out(x))), jnp.asarray(X[None])
    with getattr(jax, f"debug_{kind}s")(True):
        for _ in range(2):  # JAX checks a function that it has run before in another place.
            with pytest.raises(
                FloatingPointError, match=rf"\({kind}\) encountered in root<<<.*`y`"
            ):
                root(bad * x)
            assert_allclose(root(x), X[None] ** -0.5, rtol=1e-6)


def test_debug_nans_does_not_look_into_scratch():
    with jax.debug_nans(True), contextlib.ExitStack() as stack:
        for _ in range(2):
            assert cu.untidy(1, 1)(jk.out(1), jk.scratch(1)) == 1
            stack.enter_context(jax.disable_jit())


def test_launches_run_under_disable_jit():
    with jax.disable_jit():
        for a in (1.0, 2.0, 3.0):
            assert_array_equal(jax.jit(scale)(X, a), a * X)
            assert_array_equal(jax.vmap(scale, (0, None))(X[None], a), a * X[None])
            assert_array_equal(jax.grad(lambda x, a=a: scale(x, a).sum())(X), np.full(4, a))
            assert cu.minus(1, 1)(X, X, jk.out(1, fill=a)) == a
        assert_array_equal(jax.lax.fori_loop(0, 3, lambda i, x: scale(x, 2.0), X), 8 * X)


def test_an_eager_op_or_elementwise_function_is_never_specialised(lowered):
    module = jk.Module(SOURCE + "__device__ float twice(float x, float a) { return 2 * x * a; }")
    op = jk.op(lambda x, a: module.scale(1, 4)(x, a, jk.out(x)))
    with jk.options(specialize=True):
        for function in (op, jk.elementwise(module.twice)):
            lowered.clear()
            function(X, 2.0), function(X, X[0]), jax.vmap(function)(X[None], X[:1])
            assert lowered and not any(each.specialize for each in lowered)
            lowered.clear()
            jax.jit(function)(X, 2.0)
            assert [each.specialize for each in lowered] == [True]


def test_many_equal_launches_are_lowered_for_a_gpu_as_one_function():
    def repeated(times):
        return lambda x: functools.reduce(scale, [-1.0] * times, x)

    counts = [cuda_hlo(repeated(n), X).count("custom_call @jaxkern_launch") for n in (3, 41, 4)]
    assert counts == [3, 1, 4]
    assert_array_equal(jax.jit(repeated(41))(X), -X)
    assert_array_equal(jax.jit(jax.vmap(repeated(41)))(np.stack([X, -X])), [-X, X])
    assert_array_equal(jax.jit(jax.grad(lambda x: repeated(41)(x).sum()))(X), [-1] * 4)


@pytest.mark.parametrize(
    ("launch", "want"),
    [
        (lambda x: cu.minus(1, 1)(x, 2 * x, jk.inout(x)), [0, 2, 3, 4]),
        (lambda x: cu.minus(1, 1)(x, 2 * x, jk.out(4, fill=x[3])), [3, 4, 4, 4]),
        (lambda x: cu.minus(1, 1)(x, X, jk.out(4, fill=5)), [5, 5, 5, 5]),
        (lambda x: cu.minus(0, 1)(x, 2 * x, jk.inout(x)), X),
        (lambda x: cu.untidy(1, 1)(jk.out(1), jk.scratch(1)), [1]),
    ],
)
def test_a_call_that_is_traced_again_gives_the_same_program(launch, want):
    first, second = (jax.make_jaxpr(lambda x: launch(x))(X) for _ in range(2))
    assert str(first) == str(second)
    assert_array_equal(jax.jit(launch)(X), want)
