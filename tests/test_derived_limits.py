"""What cannot be derived is refused when tracing, and a tape is never overrun."""

import ctypes
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derived_support import assert_close
from support import normal, run_python

import jaxkern as jk

MODES = {
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,))[1],
    "vjp": lambda f, x: jax.vjp(f, x)[1](x)[0],
}
x = abs(normal(32)) + 1


def refusal(mode, function, x=x):
    with pytest.raises(jk.Error) as caught:
        jax.eval_shape(lambda x: MODES[mode](function, x), x)
    message = str(caught.value)
    assert "defvjp" in message or "defjvp" in message, message
    return message


# Each is the third line of a kernel in which `v` is `x[t]`.
UNDERIVABLE = {
    "subtracted bits": "y[t] = __int_as_float(0x5f3759df - (__float_as_int(v) >> 1));",
    "a raised exponent": "y[t] = __int_as_float(__float_as_int(v) + (1 << 23));",
    "a masked mantissa": "y[t] = __uint_as_float(__float_as_uint(v) & 0x807fffff | 0x3f800000);",
    "reversed bits": "y[t] = __uint_as_float(__brev(__float_as_uint(v)));",
    "integers in memory": "((int*)y)[t] = ((const int*)x)[t] * 3;",
    "an integer atomic": "atomicAdd((int*)y, __float_as_int(v));",
    "a tensor core": 'asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, '
    '{%4,%4}, {%4}, {%0,%1,%2,%3};" : "+f"(y[t]), "+f"(v), "+f"(a), "+f"(b) '
    ': "r"(__float_as_int(x[t])));',
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", UNDERIVABLE)
def test_a_refusal_shows_the_line_and_the_way_out(kind, mode):
    line = UNDERIVABLE[kind]
    cu = jk.Module(
        "__global__ void odd(const float* x, float* y) {\n"
        f"  int t = threadIdx.x; float v = x[t], a = 0, b = 0;\n  {line}\n}}"
    )
    message = refusal(mode, lambda x: cu.odd(1, 32)(x, jk.out(x, fill=0)))
    assert "odd" in message and f"line 3 | {line[:40]}" in message


@pytest.mark.parametrize("mode", MODES)
def test_bits_are_followed_through_shared_memory_and_into_a_function(mode):
    cu = jk.Module(r"""__device__ __noinline__ int halve(int bits) {
      return (bits >> 1) + 0x1fc00000;
    }
    __global__ void hidden(const float* x, float* y) {
      __shared__ float posted[32];
      posted[threadIdx.x] = x[threadIdx.x];
      __syncthreads();
      y[threadIdx.x] = __int_as_float(halve(((int*)posted)[31 - threadIdx.x]));
    }""")
    assert "line 2 | return (bits >> 1)" in refusal(mode, lambda x: cu.hidden(1, 32)(x, jk.out(x)))


def test_the_way_out_of_a_refusal_works():
    cu = jk.Module(
        "__global__ void twice(const float* x, float* y) {"
        f" int t = threadIdx.x; float v = x[t]; {UNDERIVABLE['a raised exponent']} }}"
    )
    op = jk.op(reference=lambda x: 2 * x)(lambda x: cu.twice(1, 32)(x, jk.out(x)))
    assert_close(jax.vjp(op, x)[1](x)[0], 2 * x)


def test_blocks_that_wait_for_each_other_have_no_reverse_mode():
    cu = jk.Module(r"""__global__ void chain(const float* x, int* turn, volatile float* y) {
      int b = blockIdx.x;
      while (atomicAdd(turn, 0) != b) {}
      y[b] = x[b] * (b ? y[b - 1] : 1);
      __threadfence();
      atomicAdd(turn, 1);
    }""")
    message = refusal("vjp", lambda x: cu.chain(32, 1)(x, jk.scratch(1, fill=0), jk.out(x)))
    assert re.search(r"line [3-6] \| ", message)


def test_a_last_block_that_sums_the_work_of_the_others_has_no_reverse_mode():
    cu = jk.Module(r"""__global__ void finish(const float* x, int* done, float* parts, float* y) {
      parts[blockIdx.x] = x[blockIdx.x] * x[blockIdx.x];
      __threadfence();
      if (atomicAdd(done, 1) == gridDim.x - 1)
        for (int k = 0; k < 32; ++k) y[k] = parts[k] * parts[31 - k];
    }""")

    def finish(x):
        return cu.finish(32, 1)(x, jk.scratch(1, fill=0), jk.scratch(x), jk.out(x))

    assert re.search(r"line [2-5] \| ", refusal("vjp", finish))


@pytest.mark.parametrize("mode", MODES)
def test_machine_code_alone_is_refused(mode):
    text = 'extern "C" __global__ void twice(const float* x, float* y)'
    with jk.options(arch=jk.device().arch if jax.default_backend() == "gpu" else "sm_80"):
        cubin = jk.Module(text + " { y[threadIdx.x] = 2 * x[threadIdx.x]; }").twice.cubin
        cu = jk.load(cubin, declarations=text + ";")
        assert "PTX" in refusal(mode, lambda x: cu.twice(1, 32)(x, jk.out(x)))


# The tape

cu = jk.Module(r"""
__global__ void counted(const float* x, float* y, int steps) {
  float s = x[threadIdx.x];
  for (int k = 0; k < steps; ++k) s = sinf(s);
  y[threadIdx.x] = s;
}
__global__ void told(const float* x, const int* steps, float* y) {
  float s = x[threadIdx.x];
  for (int k = 0; k < steps[threadIdx.x]; ++k) s = sinf(s);
  y[threadIdx.x] = s;
}""")
START = np.float32([0.01, 0.02, 0.03])


def true_slopes(steps):
    s, slopes = np.float64(START), np.ones(3)
    for k in range(max(steps)):
        s, slopes = np.sin(s), slopes * np.where(k < np.array(steps), np.cos(s), 1)
    return np.float32(slopes)


def told(steps, **settings):
    return lambda x: cu.told(1, 3, **settings)(x, np.int32(steps), jk.out(x))


def gradient(function):
    return jax.jit(jax.grad(lambda x: function(x).sum()))(START)


def test_a_loop_whose_length_is_known_gets_the_tape_that_it_needs():
    found = gradient(lambda x: cu.counted(1, 3)(x, jk.out(x), 20_000))
    assert_close(found, true_slopes([20_000] * 3), 2e-3)


def test_tape_makes_room_for_a_long_loop_whose_length_is_data():
    steps = [0, 20_000, 7]
    assert_close(gradient(told(steps, tape=2**20)), true_slopes(steps), 2e-3)


def test_forward_mode_needs_no_tape():
    steps = [0, 500, 7]
    found = jax.jvp(told(steps, tape=16), (START,), (np.ones_like(START),))[1]
    assert_close(found, true_slopes(steps), 1e-4)


@pytest.mark.parametrize("settings", [{"tape": 64}, {}], ids=["given", "default"])
def test_a_tape_that_overflows_gives_nan_and_says_what_to_change(settings, capfd):
    found = np.asarray(gradient(told([1, 100_000, 2], **settings)))
    ctypes.CDLL(None).fflush(None)
    assert np.isnan(found[1]) and "tape=" in "".join(capfd.readouterr())
    assert (np.isnan(found) | np.isclose(found, true_slopes([1, 0, 2]))).all()


def test_a_derivative_is_right_or_nan_at_each_length_around_the_end_of_the_tape():
    slopes = jax.jit(jax.grad(lambda x, steps: cu.told(1, 3, tape=64)(x, steps, jk.out(x)).sum()))
    found = np.array([slopes(START * 30, np.int32([n] * 3)) for n in range(40)])
    s, wanted = np.float64(START * 30), [np.ones(3)]
    for _ in range(39):
        wanted.append(wanted[-1] * np.cos(s))
        s = np.sin(s)
    assert (np.isnan(found) | np.isclose(found, wanted, rtol=1e-4)).all()
    assert np.isfinite(found[:3]).all() and np.isnan(found[-1]).all()


@pytest.mark.parametrize(
    "launch",
    [
        lambda x: cu.told(2**20, 1024, tape=2**20)(x, np.ones(1024, np.int32), jk.out(x)),
        lambda x: cu.counted(2**10, 1024)(x, jk.out(x), 2**30),
    ],
    ids=["given", "worked out"],
)
def test_a_tape_that_no_device_could_hold_is_refused_with_its_size(launch):
    with pytest.raises(jk.Error, match=r"(?s)tape.*\d ?([GTP]i?B|bytes)"):
        jax.jit(jax.grad(lambda x: launch(x).sum())).lower(jnp.ones(1024))


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["cuda_async", "platform"])
def test_a_tape_is_held_to_the_gpu_s_memory_under_an_allocator_without_a_limit(allocator):
    code = """
        import jax, jax.numpy as jnp, jaxkern as jk
        cu = jk.Module("__global__ void k(float* x) { while (*x > 2) *x = sqrtf(*x); }")
        slope = lambda blocks: jax.grad(lambda x: cu.k(blocks, 1, tape=2**20)(jk.inout(x)))
        print(slope(1)(4.0))
        jax.jit(slope(2**30)).lower(4.0)
    """
    result = run_python(code, env={"XLA_PYTHON_CLIENT_ALLOCATOR": allocator}, check=False)
    assert result.stdout == "0.25\n"
    assert re.search(r"needs a tape of .* The device has [\d.]+ GiB", result.stderr)


@pytest.mark.parametrize("tape", [-1, 2.5, "big"])
def test_a_tape_that_is_no_count_of_bytes_is_refused(tape):
    with pytest.raises(jk.Error, match="tape"):
        told([1, 1, 1], tape=tape)(START)
