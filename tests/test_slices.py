"""A call keeps its promises beside slices and updates, which XLA on a GPU would fuse into it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzzing import IN_JAX, IN_NUMPY, MODULUS, Program
from numpy.testing import assert_array_equal
from support import cuda_hlo

import jaxkern as jk

ROWS = np.random.default_rng(0).integers(MODULUS, size=(4, 64)).astype(np.float32)  # 256 bytes each

PROGRAMS = {
    "an output that replaces its input": "set_at(x, 1, reverse(x[1], 7))",
    "an inout of a slice": "absorb(x[0], x[1])",
    "a whole inout beside a sliced input": "absorb(x[0], x.max(0))",
    "an inout under map": "lax_map(lambda row: absorb(x[0], row), x)",
    "a fill under map": "lax_map(lambda row: absorb_into_fill(row, 7), x)",
    "a filled scratch under map": "lax_map(lambda row: couple_scratch(7, row), x)",
    "an input at an odd offset": "wide(x.ravel()[1:65])",
    "an output at an odd offset": "set_window(x.ravel(), wide(x.max(0)), 1)",
    "one array as input and inout": "absorb(x, x)",
    "one slice as input and inout": "lax_map(lambda row: absorb(row, row), x)",
    "one array as two inouts": "stack(couple(x, x))",
    "equal fills": "stack([*couple_fills(x, 7, 7), absorb_into_fill(x, 7)])",
    "an inout of an FFT under map": "lax_map(lambda row: spectrum(row, row), x)",
    "an FFT that replaces its input": "set_at(x, 1, spectrum(x[1], 7))",
}


@pytest.mark.parametrize("donated", [(), pytest.param((0,), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", PROGRAMS)
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_buffers_are_apart_aligned_and_start_right(case, donated):
    in_jax, in_numpy = (eval(f"lambda x: {PROGRAMS[case]}", {**n}) for n in (IN_JAX, IN_NUMPY))
    assert_array_equal(jax.jit(in_jax, donate_argnums=donated)(jnp.array(ROWS)), in_numpy(ROWS))


@pytest.mark.gpu
def test_an_elementwise_function_takes_a_large_slice_at_an_odd_offset():
    x = np.arange(2**20 + 1, dtype=np.float32) % MODULUS
    assert_array_equal(jax.jit(lambda x: IN_JAX["triple"](x[1:]))(x), (3 * x[1:] + 2) % MODULUS)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_agrees_with_numpy(seed):
    program = Program(seed)
    assert program.fault() is None, program


@pytest.mark.parametrize(
    "call", ["couple(x[0], x[1])", "vmap(wide)(x[:, :18])", "triple(x[1])", "spectrum(x[1], 7)"]
)
def test_for_a_gpu_each_buffer_is_behind_a_barrier_of_its_own(call):
    """That is all that keeps XLA from fusing, and it shows without a GPU."""
    text = cuda_hlo(eval(f"lambda x: {call}", {**IN_JAX}), ROWS)
    functions = re.sub(r'".*"', "", text).split("func.func")  # without the attributes
    (body,) = [f for f in functions if "custom_call @jaxkern" in f]
    result, operands = re.search(r"(%\w+)\S* = \S+ @jaxkern_\w+\((.*?)\)", body).groups()
    for operand in operands.split(", "):
        assert re.search(rf"{operand} = stablehlo.optimization_barrier [^,]* :", body)
    users = [line for line in body.splitlines() if re.search(rf"{result}\b(?!:| =)", line)]
    assert users and all(re.search(r"optimization_barrier [^,]* :", line) for line in users)


@pytest.mark.cpu
def test_no_slice_comes_between_a_barrier_and_its_call_on_an_automatic_mesh(tmp_path):
    """Five rows on four devices are padded, and XLA slices the padding off after it gathers."""
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(np.tile(ROWS, (2, 1)), jax.NamedSharding(mesh, jax.P("a")))
    lowered = jax.jit(lambda x: IN_JAX["couple_scratch"](7, jnp.abs(x[:5]))).lower(x)
    dump = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "spmd-partitioning"}
    assert_array_equal(lowered.compile(dump)(x), IN_NUMPY["couple_scratch"](7, np.array(x)[:5]))
    (path,) = tmp_path.glob("*.after_spmd-partitioning*")
    text = path.read_text()
    for operand in re.search(r"custom-call\((.*?)\), \S+jaxkern", text)[1].split(", "):
        assert re.search(rf"{re.escape(operand)} = \S+ opt-barrier", text)
    assert re.search(r"f32\[2,64\]\S* abs", text), "what comes before the call stays sharded"


def test_barriers_copy_no_donated_inout_and_keep_no_unused_launch():
    increment = jk.Module("__global__ void increment(float* y) { *y += 1; }").increment(1, 1)
    x = jnp.zeros(2**16)
    twice = jax.jit(lambda x: increment(jk.inout(increment(jk.inout(x)))), donate_argnums=0)
    compiled = twice.lower(x).compile()
    assert " copy(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes
    assert compiled(x)[0] == 2
    unused = jax.jit(lambda x: (increment(jk.inout(x)), x + 1)[1]).lower(ROWS).compile()
    assert "jaxkern_launch_v1" not in unused.as_text()


def test_an_export_keeps_its_promises_among_the_slices_of_its_caller():
    absorb = jax.jit(lambda row: IN_JAX["absorb_into_fill"](row, 7))
    stored = jax.export.export(absorb, disabled_checks=jk.export_checks())(ROWS[0]).serialize()
    exported = jax.export.deserialize(stored)
    assert exported.mlir_module().count("optimization_barrier") == 3
    found = jax.jit(lambda x: jax.lax.map(exported.call, x))(ROWS)
    assert_array_equal(found, (22 + ROWS[:, ::-1]) % MODULUS)
