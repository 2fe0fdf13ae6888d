"""`jk.tune` finds the fastest right configuration, explains the others, and remembers."""

import os
import pty
import subprocess
import sys
import termios
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal, run_python

import jaxkern as jk
from jaxkern._toolchain import nvrtc
from jaxkern._tune import search, timing

SOURCE = r"""
// Every thread wastes `work` dependent steps, and writes if it is below WRITTEN.
#ifndef WRITTEN
#define WRITTEN 1 << 30
#endif
template <class T, int FACTOR = 2>
__global__ void twice(const T* x, T* y, int n, int work) {
  static_assert(FACTOR > 0, "FACTOR must be positive");
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned state = i;
  while (work--) state = state * state + 12345;
  if (i < n && i < WRITTEN && state != 0xdeadbeef) y[i] = x[i] * T(FACTOR);
}
"""
cu = jk.Module(SOURCE)
X = normal(64)
SLOW = 20_000
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
ranks_by_time = pytest.mark.no_sanitizer


def twice(x, work=0, block=32, factor=2, module=cu):
    launch = module.twice[x.dtype, factor](threads=x.size, block=block)
    return launch(x, jk.out(x), x.size, work)


def errors(tuning):
    return [result.error for result in tuning.results]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path))


@pytest.fixture
def timed(monkeypatch):
    """Grows by one whenever a program is timed."""
    runs = []
    monkeypatch.setattr(
        "jaxkern._tune.trial.Stopwatch", lambda *args: runs.append(args) or timing.Stopwatch(*args)
    )
    return runs


@ranks_by_time
def test_the_fastest_configuration_wins_and_results_follow_the_choices():
    tuning = jk.tune(twice, X, expected=2 * X, work=[SLOW, 0, 4 * SLOW], block=[32])
    assert tuning.best == {"work": 0, "block": 32}
    assert [result.config["work"] for result in tuning.results] == [SLOW, 0, 4 * SLOW]
    slow, fast, slowest = (result.seconds for result in tuning.results)
    assert 0 < fast < slow < slowest and errors(tuning) == [None] * 3
    np.testing.assert_array_equal(twice(X, **tuning.best), 2 * X)


def test_where_filters_the_product_of_any_iterables():
    tuning = jk.tune(
        twice, X, where=lambda work, block: work + block != 33, work=range(2), block=np.r_[32, 64]
    )
    assert [tuple(r.config.values()) for r in tuning.results] == [(0, 32), (0, 64), (1, 64)]


@ranks_by_time
def test_choices_may_be_kernels_attributes_and_plain_jax():
    def launch(kernel):
        return lambda x: kernel(2, 32)(x, jk.out(x), 64, SLOW)

    carved = cu.twice.with_attributes(preferred_shared_memory_carveout=50)
    ways = [launch(cu.twice), launch(carved), lambda x: x + x]
    tuning = jk.tune(lambda x, way: way(x), X, expected=2 * X, way=ways)
    assert tuning.best["way"] is ways[2] and errors(tuning) == [None] * 3


@ranks_by_time
def test_an_op_is_tuned_over_its_static_arguments_or_as_its_reference():
    op = jk.op(
        twice, static_argnames=("work", "block", "factor", "module"), reference=lambda x, **_: -x
    )
    assert jk.tune(op, X, expected=2 * X, work=[SLOW, 0]).best == {"work": 0}
    with jk.options(use_reference=True):
        assert errors(jk.tune(op, X, expected=-X, work=[SLOW, 0])) == [None, None]


def test_the_callers_settings_hold_in_the_threads_that_compile(x64):
    seen = set()

    def record(x, block):
        seen.add((x.dtype.name, jk.device().arch, jax.default_matmul_precision.value))
        return x + block

    with jk.options(arch="sm_86"), jax.default_matmul_precision("highest"):
        jk.tune(record, X.astype(np.float64), block=[1, 2])
    assert seen == {("float64", "sm_86", "highest")}


def test_arguments_may_be_pytrees_keys_and_python_values():
    def function(tree, key, n, label, block):
        assert label == "as it is"
        y = cu.twice(threads=n, block=block)(tree["x"], jk.out(tree["x"]), n, 0)
        return {"y": y, "rest": (key, jnp.int32(n))}

    key = jax.random.key(0)
    expected = {"y": 2 * X, "rest": [key, 64]}
    tuning = jk.tune(function, {"x": X}, key, 64, "as it is", expected=expected, block=[32, 64])
    assert errors(tuning) == [None, None]


@ranks_by_time
def test_a_function_may_have_no_arguments_or_no_choices():
    x = jnp.asarray(X)
    assert jk.tune(lambda work: twice(x, work), work=[SLOW, 0]).best == {"work": 0}
    assert jk.tune(twice, X).best == {}


def test_donated_and_inout_arguments_keep_their_values():
    bump = jk.Module("__global__ void bump(float* x) { x[threadIdx.x] += 1; }").bump
    function = jax.jit(lambda x, n: bump(1, n)(jk.inout(x)), static_argnames="n", donate_argnums=0)
    x = jnp.asarray(X)
    assert jk.tune(function, x, expected=X + 1, n=[32, 64]).best == {"n": 64}
    np.testing.assert_array_equal(x, X)


def test_sharded_arguments_are_tuned_under_the_callers_mesh():
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(4, 20_000), jax.P("rows"))
        rows = lambda x, work: jax.vmap(lambda row: twice(row, work))(x)  # noqa: E731
        assert jk.tune(rows, x, expected=2 * x, work=[300, 0]).best == {"work": 0}


def test_failures_are_recorded_with_their_reasons_and_skipped():
    def function(x, config):
        return twice(x, **config)

    configs = [{"factor": 0}, {"block": 2048}, {"factor": 3}, {"work": SLOW}, {"blok": 1}]
    tuning = jk.tune(function, X, expected=2 * X, config=configs)
    assert tuning.best == {"config": {"work": SLOW}}
    compiling, launching, wrong, right, typo = errors(tuning)
    assert "CompileError" in compiling and "FACTOR must be positive" in compiling
    assert "LaunchError" in launching and "at most 1024" in launching
    assert "64 of 64 elements differ; the first is at index [0]" in wrong
    assert right is None and "blok" in typo
    assert [result.seconds is None for result in tuning.results] == [True, True, True, False, True]


@pytest.mark.cpu
def test_a_fault_in_the_interpreter_rules_out_only_its_configuration():
    tuning = jk.tune(lambda x, n: cu.twice(3, 32)(x, jk.out(x), n, 0), X, n=[96, 64])
    assert tuning.best == {"n": 64} and "`x`" in errors(tuning)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_output_left_unwritten_does_not_pass_on_an_earlier_right_answer(dtype):
    @jk.op(static_argnames="written")
    def function(x, written):
        return twice(x, module=cu.define(WRITTEN=written)) + 0 * x

    x = np.arange(64, dtype=dtype)[::-1]  # The last answer is 0, as fresh memory may be.
    tuning = jk.tune(function, x, expected=2 * x, written=[64, 0, 65, 63])
    assert [error is None for error in errors(tuning)] == [True, False, True, False]
    assert "1 of 64 elements differ; the first is at index [63]" in errors(tuning)[3]


@pytest.mark.parametrize("size", [64, 100_000])
@pytest.mark.parametrize(
    ("dtype", "slight", "gross"), [(np.float32, 1e-6, 1e-2), (jnp.bfloat16, 1e-2, 0.5)]
)
def test_answers_are_compared_within_their_dtypes_tolerance(size, dtype, slight, gross):
    x = (normal(size) * 1e-9).astype(dtype)
    x[:3] = np.nan, np.inf, 1e-9
    tuning = jk.tune(
        lambda x, error: x.at[2].multiply(1 + error), x, expected=x, error=[slight, gross, np.nan]
    )
    assert [error is None for error in errors(tuning)] == [True, False, False]


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        (2 * X[:1], r"has the shape \(64,\), not \(1,\)"),
        ((2 * X, 2 * X), "has the structure"),
        (X, "block=32, and 1 more:\n    The result differs from `expected`: 64 of 64"),
    ],
)
def test_if_no_answer_is_right_the_error_says_why(expected, message):
    with pytest.raises(jk.Error, match=f"(?s)No configuration of twice worked.*{message}"):
        jk.tune(twice, X, expected=expected, block=[32, 64])


def test_if_all_fail_alike_the_error_is_of_their_kind():
    with pytest.raises(jk.LaunchError, match=r"(?s)block=2048:.*1024.*block=4096:.*1024"):
        jk.tune(twice, X, block=[2048, 4096])


@ranks_by_time
def test_the_result_prints_as_a_table_from_fastest_to_failed():
    lines = str(jk.tune(twice, X, work=[SLOW, 0], block=[2048, 32])).splitlines()
    assert lines[0].split() == ["work", "block", "time"] and len(lines) == 5
    assert lines[1].split()[:2] == ["0", "32"] and lines[1].endswith("s  best")
    assert lines[2].split()[:2] == [str(SLOW), "32"] and lines[2].endswith("x")
    assert all("2048" in line and "LaunchError" in line for line in lines[3:])


def test_a_second_run_times_nothing_whatever_the_values(timed):
    first = jk.tune(twice, X, expected=2 * X, block=[32, 64], factor=[2, 3])
    timed.clear()
    again = jk.tune(twice, X, expected=2 * X, block=[32, 64], factor=[2, 3])
    assert again == first
    assert jk.tune(twice, -X, block=[32, 64]).best == {"block": first.best["block"]}
    assert not timed


@pytest.mark.parametrize(
    "weigh",
    [
        lambda w: lambda x: x * w,
        lambda w: jax.jit(lambda x: x * jnp.asarray(w)),
        lambda w: lambda x: jax.lax.cond(x[0] < 99, lambda: x * w, lambda: x),
        lambda w: (lambda ref: lambda x: x * ref[...])(jax.new_ref(jnp.asarray(w))),
        lambda w: lambda x: jax.pure_callback(lambda x: np.asarray(x) * w, x, x),
    ],
    ids=["closure", "inner jit", "branch", "Ref", "callback"],
)
def test_a_verdict_does_not_outlive_the_weights_that_the_function_closes_over(weigh):
    right, wrong = np.ones((2, 64), np.float32)
    wrong[32] = 3

    def tune(w):
        scale = weigh(w)
        return jk.tune(lambda x: twice(scale(x)), X, expected=2 * X)

    tune(right)
    with pytest.raises(jk.Error, match="differs"):
        tune(wrong)


def test_a_traced_count_of_steps_is_timed_again(timed):
    for work in (1, 2, 1):
        jk.tune(twice, X, jnp.int32(work))
    assert len(timed) == 2


def test_a_remembered_time_does_not_vouch_for_an_answer():
    assert errors(jk.tune(twice, X, factor=[2, 3])) == [None, None]
    assert jk.tune(twice, X, expected=3 * X, factor=[2, 3]).best == {"factor": 3}
    assert jk.tune(twice, X, expected=2 * X, factor=[2, 3]).best == {"factor": 2}
    assert jk.tune(twice, X * 2 / 3, expected=2 * X, factor=[2, 3]).best == {"factor": 3}


@pytest.mark.parametrize(
    "change",
    [
        lambda x, work: twice(x, work, module=jk.Module(SOURCE.replace("12345", "54321"))),
        lambda x, work: twice(x, work + 1),
        lambda x, work: twice(x[:32], work),
        lambda x, work: twice(x.astype(jnp.int32), work),
        lambda x, work: jnp.sin(twice(x, work)),
    ],
    ids=["kernel", "scalar", "shape", "dtype", "the JAX around it"],
)
def test_a_changed_program_is_timed_again(timed, change):
    jk.tune(twice, X, work=[1])
    jk.tune(change, X, work=[1])
    assert len(timed) == 2


@ranks_by_time
def test_an_interrupted_run_resumes(timed, monkeypatch):
    measure, choices = search._measure, [0, SLOW, 2 * SLOW, 3 * SLOW]

    def interrupt(*args):
        if len(timed) == 2:
            raise KeyboardInterrupt
        measure(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search, "_measure", interrupt)
        jk.tune(twice, X, work=choices)
    assert jk.tune(twice, X, work=choices).best == {"work": 0}
    assert len(timed) == 4


@ranks_by_time
def test_an_unwritable_cache_only_loses_the_memory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert jk.tune(twice, X, work=[SLOW, 0]).best == {"work": 0}


SCRIPT = f"""
import jax.numpy as jnp, jaxkern as jk
cu = jk.Module({SOURCE!r})
def twice(x, block):
    return cu.twice(threads=x.size, block=block)(x, jk.out(x), x.size, 0)
print([result.seconds for result in jk.tune(twice, jnp.ones(64), block=[32, 64]).results])
"""


@pytest.mark.no_sanitizer
def test_another_process_gets_the_same_times_and_only_a_terminal_a_progress_bar():
    piped = run_python(SCRIPT)
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    shown = subprocess.check_output([sys.executable, "-c", SCRIPT], stderr=terminal, text=True)
    os.write(terminal, b"\n")
    bar = os.read(reader, 1 << 16).decode(errors="replace")
    os.close(reader), os.close(terminal)
    assert shown == piped.stdout
    assert "Tuning twice" in bar and "Tuning" not in piped.stderr


@two_cores
def test_configurations_are_in_the_compiler_at_the_same_time(monkeypatch):
    run, meeting = nvrtc.run, threading.Barrier(2, timeout=60)
    module = jk.Module(SOURCE)

    def meet(source, headers, *args):
        if any("twice" in text for text in headers.values()):
            meeting.wait()
        return run(source, headers, *args)

    monkeypatch.setattr(nvrtc, "run", meet)
    assert errors(jk.tune(twice, X, factor=[5, 6], module=[module])) == [None, None]


@pytest.mark.parametrize(
    "transformed",
    [
        jax.jit(lambda x: jk.tune(twice, x, block=[32])),
        jax.vmap(lambda x: jk.tune(twice, x, block=[32])),
        jax.jit(lambda x: jk.tune(twice, X, expected=x, block=[32])),
        jax.jit(lambda x: jk.tune(twice, X, work=[x[0].astype(int)])),
        jax.jit(lambda x: jk.tune(lambda block: twice(x, 0, block), block=[32])),
    ],
)
def test_tracers_are_refused_with_advice(transformed):
    with pytest.raises(jk.ArgumentError, match=r"(?s)tracer.*outside jit.*\*\*tuning.best"):
        transformed(X)


def test_concrete_arrays_can_be_tuned_on_while_tracing():
    @jax.jit
    def function(x):
        return twice(x, **jk.tune(twice, X, expected=3 * X, factor=[2, 3]).best)

    np.testing.assert_array_equal(function(X), 3 * X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.tune(twice, X, block=32), r"write block=\[32\]"),
        (lambda: jk.tune(twice, X, block="32"), r"write block=\['32'\]"),
        (lambda: jk.tune(twice, X, block=[]), "`block` is empty"),
        (lambda: jk.tune(twice, X, where=lambda block: False, block=[1, 2]), "rejects all 2"),
        (lambda: jk.tune(twice, X, where=True, block=[1]), "`where` is a function"),
        (lambda: jk.tune(twice, X, expected=twice, block=[1]), "pass its result"),
        (lambda: jk.tune(twice, jax.ShapeDtypeStruct((64,), X.dtype), block=[1]), "typical values"),
        (lambda: jk.tune(twice, jax.new_ref(X), block=[1]), "would overwrite the jax.Ref"),
        (lambda: jk.tune(X, block=[1]), "function to time first"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, message):
    with pytest.raises(jk.ArgumentError, match=message):
        call()


@pytest.mark.gpu
@ranks_by_time
def test_kernels_far_quicker_than_a_call_are_told_apart():
    spin = jk.Module("""__global__ void spin(int cycles, int* done) {
      for (auto start = clock64(); clock64() - start < cycles;) *done = 1;
    }""").spin
    tuning = jk.tune(lambda cycles: spin(1, 1)(cycles, jk.out(1)), cycles=[12_000, 2000, 6000])
    long, short, middle = (result.seconds for result in tuning.results)
    assert short < middle < long < short + 20e-6


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_a_configuration_that_crashes_the_gpu_is_named_and_then_skipped():
    script = """
        import jaxkern as jk
        poke = jk.Module("__global__ void poke(int* y, long long i) { y[i] = 1; }").poke
        print(jk.tune(lambda i: poke(1, 1)(jk.out(1), i), i=[2**50, 0]))
    """
    assert f"crashed the GPU with i={2**50}" in run_python(script, check=False).stderr
    assert "crashed the GPU in an earlier run" in run_python(script).stdout


def test_a_where_that_lacks_a_choice_is_refused_with_the_fix():
    with pytest.raises(jk.ArgumentError, match=r"(?s)every choice.*'b'.*lambda a, b"):
        jk.tune(lambda a, b: 0, where=lambda a: True, a=[1], b=[2])
