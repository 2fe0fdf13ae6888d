"""The command line."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._cli.main import main

SOURCE = r"""
#include <iostream>
__constant__ int offset[1];
extern "C" __global__ void __launch_bounds__(64) fill(int* y) {
  __shared__ int staged[100];
  staged[threadIdx.x] = VALUE + offset[0];
  __syncthreads();
  y[threadIdx.x] = staged[0];
}
namespace ns { __global__ void zero(float* y) { *y = 0; } }
template <class T> __global__ void one(T* y) { *y = 1; }
template __global__ void one<int>(int*);
int main() { std::cout << "host code"; }
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command beside k.cu, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "k.cu").write_text(SOURCE)

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("name", ["k.ptx", pytest.param("k.cubin", marks=pytest.mark.gpu)])
def test_compile_writes_every_kernel_and_they_run(cli, name):
    assert "one is a template" in cli(f"compile k.cu -DVALUE=7 -o {name}")
    module = jk.load(name)
    y = module.fill(1, 2, symbols={"offset": np.int32([1])})(jk.out(2, np.int32))
    np.testing.assert_array_equal(y, [8, 8])
    assert module.zero(1, 1)(jk.out(1, np.float32)) == 0
    assert module.one(1, 1)(jk.out(1, np.int32)) == 1


def test_compile_takes_an_architecture_and_template_instances(cli):
    cli("compile -D VALUE=1 k.cu --arch sm_90a --kernel one<float> --kernel one<char>")
    text = cli("inspect k.cubin")
    assert text.startswith("Cubin for sm_90a")
    assert "one<float>(float*)" in text
    assert "one<char>(char*)" in text
    assert "PTX for sm_90" in cli("compile k.cu -arch=compute_90 -DVALUE=1")


@pytest.mark.parametrize(
    ("file", "signature"),
    [("k.cu -DVALUE=1", "fill(int* y)"), ("k.cubin", "fill(<8 bytes>)"), ("k.ptx", "fill(<8")],
)
def test_inspect_shows_signatures_registers_and_shared_memory(cli, file, signature):
    if ".cu " not in file:
        cli(f"compile k.cu --arch sm_90 -DVALUE=1 -o {file}")
    log = jk.Module(SOURCE, defines={"VALUE": 1}, options=["-Xptxas=-v"])
    with jk.options(arch="sm_90"):
        registers = log.fill.log.partition("'fill'")[2].partition("Used ")[2].split()[0]
    text = cli(f"inspect {file} --arch sm_90")
    assert signature in text
    assert f"registers: {registers}\n    shared memory: 400 bytes\n    most threads: 64" in text
    assert "ns::zero(float*" in text


@pytest.mark.parametrize(
    ("line", "wrote"),
    [
        ("--gpu-architecture sm_90 --output-file=b.cubin k.cu", "b.cubin: a cubin for sm_90"),
        ("-gencode arch=compute_86,code=sm_86 k.cu -ob.cubin", "b.cubin: a cubin for sm_86"),
        ("k.cu --generate-code=arch=compute_86,code=compute_86", "k.ptx: PTX for sm_86"),
        (
            "-arch compute_89 -cubin -O3 -x cu -diag-suppress 177 -- k.cu",
            "k.cubin: a cubin for sm_89",
        ),
    ],
)
def test_nvccs_spellings_choose_the_output_and_the_target(cli, line, wrote):
    assert f"Wrote {wrote}" in cli(f"compile --define-macro VALUE=1 {line}")


def test_the_value_of_an_option_before_the_file_reaches_the_compiler(cli):
    assert "registers" in cli("compile -Xptxas -v -maxrregcount 64 -D VALUE=1 k.cu")


def test_inspect_refuses_a_target_that_a_cubin_cannot_run_on(cli):
    cli("compile k.cu -DVALUE=1 --arch sm_80")
    assert "cannot run on sm_90" in cli("inspect k.cubin --arch sm_90", status=1)


def test_the_bound_of_the_cache_takes_units_and_is_never_ignored(cli, monkeypatch):
    for text, size in ("100M", 100 << 20), ("1.5 GiB", 3 << 29), ("2kB", 2000), ("0", 0):
        monkeypatch.setenv("JAXKERN_CACHE_MAX_BYTES", text)
        assert f"of {size:,} bytes" in cli("cache")
    monkeypatch.setenv("JAXKERN_CACHE_MAX_BYTES", "plenty")
    assert "JAXKERN_CACHE_MAX_BYTES must be a size" in cli("cache", status=1)
    with pytest.warns(UserWarning, match="JAXKERN_CACHE_MAX_BYTES"):
        assert jk.Module("__global__ void k() {}").k.ptx


def test_cache_shows_lists_and_clears_only_its_own_files(cli, tmp_path):
    assert "Entries:  0" in cli("cache")
    cli("inspect k.cu -DVALUE=2 --kernel fill")
    (tmp_path / "cache/notes.txt").write_text("mine")
    assert f"Location: {tmp_path / 'cache'}\nEntries:  1" in cli("cache")
    assert " fill-sm_" in cli("cache list")
    assert "Removed 1 entries" in cli("cache clear")
    assert os.listdir(tmp_path / "cache") == ["notes.txt"]


def test_doctor_reports_versions_places_and_a_launch(cli):
    text = cli("doctor")
    for part in jax.__version__, "libnvrtc", "bin/ptxas", "under jit and vmap", "No problems":
        assert part in text


def test_doctor_says_what_to_fix(cli, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", "k.cu/cache")
    text = cli("doctor", status=1)
    assert "PROBLEM cache" in text
    assert "Set JAXKERN_CACHE_DIR" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile absent.cu", "absent.cu does not exist"),
        ("compile k.cu", 'k.cu:6: error: identifier "VALUE" is undefined'),
        ("compile k.cu -DVALUE=1 --arch hopper", 'such as "sm_90a"'),
        ("compile k.cu -DVALUE=1 --arch sm_10", "sm_10"),
        ("compile k.cu -DVALUE=1 --lineinf", "Did you mean -lineinfo"),
        ("compile k.cu -DVALUE=1 --kernel fil", "Did you mean `fill`"),
        ("compile k.cu -DVALUE=1 --kernel one", "Give all its arguments, as in --kernel"),
        ("compile k.cu -DVALUE=1 -o absent/k.cubin", "No such file or directory"),
        ("compile k.cu -DVALUE=1 -o k.cu", "would overwrite the source"),
        ("compile k.cu -DVALUE=1 -UVALUE", '"VALUE" is undefined'),
        ("compile k.cu", "-D NAME=VALUE for defines"),
        *(
            (f"compile k.cu -DVALUE=1 {option}", f"cannot obey {option.split()[0]}")
            for option in ("-c", "-rdc true", "--fatbin", "--keep", "-MF k.d", "-m 32", "-dlto")
        ),
        ("compile k.cu -DVALUE=1 -odir=out", "'-odir=out' is not one"),
        ("compile k.cu -DVALUE=1 --ptx -cubin", "both ptx and cubin"),
        ("compile k.cu -DVALUE=1 -o k.a --output-file k.b", "both k.a and k.b"),
        ("compile k.cu -DVALUE=1 -arch=compute_80 -code=sm_90", "one target"),
        ("compile k.cu -DVALUE=1 -gencode arch=compute_90,code=[sm_90,compute_90]", "one target"),
        ("cache list --clear", "either list or --clear"),
        ("inspect absent.cubin", "Cannot read absent.cubin"),
        (f"inspect {__file__}", "is not a cubin, a fatbin or PTX"),
    ],
)
def test_an_error_gives_a_message_and_writes_nothing(cli, tmp_path, line, message):
    assert message in cli(line, status=1)
    assert [path.name for path in tmp_path.glob("k.*")] == ["k.cu"]
    assert (tmp_path / "k.cu").read_text() == SOURCE


def test_python_m_jaxkern_gives_a_status_and_no_traceback():
    command = [sys.executable, "-m", "jaxkern", "inspect", "absent.cubin"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "jaxkern inspect: Cannot read absent.cubin" in result.stderr
    assert "Traceback" not in result.stderr
