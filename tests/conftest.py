"""Runs every test on the default backend, with several CPU devices and a cache of its own."""

import contextlib
import os
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAXKERN_STACK_BYTES", "1024")  # The recursive kernels here stay shallow.

import jax
import pytest

import jaxkern as jk
from jaxkern._launch.launch import rehearsing
from jaxkern._ptx import verify
from jaxkern._target import options

jax.config.update("jax_num_cpu_devices", 4)
verify.is_on = True

# Under JAXKERN_CHECKED=1 these still run unchecked: files, or tests by the start of their names.
UNCHECKED = (
    # They read the program, or measure it.
    "test_launches_are_captured_in_cuda_graphs",
    "test_a_scan_of_one_kernel_is_a_graph",
    "test_each_kernel_of_a_long_chain",
    "test_it_is_replayed_from_a_cuda_graph",
    "test_a_program_compiles_for_four_gpus",
    "test_barriers_copy_no_donated_inout",
    "test_an_export_keeps_its_promises_among_the_slices",
    "test_a_profile_has_the_name_of_each_kernel",
    "test_shards.py",
    "test_nested_axes_may_have_different_operands",
    # A guarded thread is never idle, and a guarded recursion needs no stack.
    "test_blocks_are_packed_only_where",
    "test_packed_blocks_assemble",
    "test_a_batch_that_would_not_fill_the_gpu",
    "test_a_batch_is_packed_for_one_devices_part",
    "test_stack.py",
    # It hides ptxas, which guards need.
    "test_missing_headers_are_needed_only",
    # They crash the GPU on purpose, or rank kernels by time.
    "test_the_manual_s_command_finds",
    "test_a_fault_on_the_gpu_is_a_runtime_error",
    "test_tune.py",
)


def pytest_configure(config):
    if options.current().checked:
        config.addinivalue_line("filterwarnings", "ignore:.* runs unchecked, since")
    if "JAXKERN_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="jaxkern-tests-")
        os.environ["JAXKERN_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


def pytest_runtest_setup(item):
    for backend in ("gpu", "cpu"):
        if item.get_closest_marker(backend) and jax.default_backend() != backend:
            pytest.skip(f"needs the {backend.upper()} as the default backend")


@pytest.fixture(autouse=True)
def _modes(request):
    is_rehearsed = request.config.getoption("rehearse") and not request.node.get_closest_marker(
        "cpu"
    )
    with contextlib.ExitStack() as stack:
        if is_rehearsed:
            stack.enter_context(rehearsing(True))
        is_listed = request.path.name in UNCHECKED or request.node.name.startswith(UNCHECKED)
        if is_listed and options.current().checked:
            stack.enter_context(jk.options(checked=False))
            stack.enter_context(pytest.MonkeyPatch.context()).setenv("JAXKERN_CHECKED", "0")
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["by_example", "gpu_plan"])
def both_plans(request):
    """Runs a test as a user's CPU would, and then with the GPU's plan and rewritten PTX."""
    if request.param == "by_example" and jax.default_backend() == "gpu":
        pytest.skip("a GPU has only its own plan")
    with rehearsing(request.param == "gpu_plan"):
        yield


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N: run every Nth test, from the Ith")
    parser.addoption(
        "--rehearse",
        action="store_true",
        help="give the interpreter the GPU's plan and PTX, with guards under JAXKERN_CHECKED=1",
    )


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index::count]
