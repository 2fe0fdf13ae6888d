"""The cache saves compilations, and never gives an error or a wrong kernel."""

import concurrent.futures
import os
import re

import pytest
from source_support import compute, values, write
from support import run_python

import jaxkern as jk
from jaxkern._toolchain import cache, toolkit

SOURCE = "namespace { template <int N> __global__ void fill(int* out) { *out = N; } }"
REPORT = """
    import hashlib, sys, jax, jaxkern as jk
    from jaxkern._toolchain import nvrtc
    with jk.options(arch="sm_90a"):
        cu = jk.Module.from_file(sys.argv[1])
        kernel = cu.fill[3]
        facts = (kernel.cubin, kernel.ptx, kernel.signature, kernel.log, cu.evaluate("sizeof(P)"))
    with jk.options(arch="compute_80"):
        print(hashlib.sha256(repr((facts, kernel.ptx)).encode()).hexdigest())
    # JAX's GPU plugin maps the library for its own use.
    is_mapped = "libnvrtc" in open("/proc/self/maps").read() and jax.default_backend() == "cpu"
    print(is_mapped or nvrtc._api.cache_info().currsize > 0)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


needs_seed = pytest.mark.skipif(
    toolkit.nvrtc().version < (12, 9), reason="older NVRTC names anonymous namespaces at random"
)


def forget_memory():
    cache._memory.clear()


@needs_seed
def test_a_warm_start_loads_no_compiler_and_any_process_gets_the_same_kernel(folder, tmp_path):
    text = '#include "p.h"\n' + SOURCE.replace("int* out", "int* out, P p") + "int main() {}"
    files = {"k.cu": text, "p.h": "#include <cuda_fp16.h>\nstruct P { half h; };"}
    here, there = (write(tmp_path / name, files) for name in ("here", "there"))
    digest, loaded = run_python(REPORT, here).stdout.split()
    assert loaded == "True"
    assert run_python(REPORT, there).stdout.split() == [digest, "False"]
    other = {"JAXKERN_CACHE_DIR": str(tmp_path / "other")}
    assert run_python(REPORT, there, env=other).stdout.split() == [digest, "True"]


def test_file_names_show_the_kernel_and_the_target(folder):
    with jk.options(arch="sm_90a"):
        assert jk.Module(SOURCE).fill[7].cubin
    (name,) = os.listdir(folder)
    assert re.fullmatch(r"fill_7_?-sm_90a-[0-9a-f]{32}\.kernel", name)


def test_the_ptx_names_no_folder_of_this_machine(tmp_path):
    source = "#include <mma.h>\n__global__ void k(__half* x) { *x = std::min(hexp(*x), x[1]); }"
    with jk.options(arch="compute_80"):
        ptx = jk.Module.from_file(write(tmp_path, {"k.cu": source})).k.ptx
    names = re.findall(r'\.file\s+\d+ "(.*)"', ptx)
    assert [name for name in names if not re.fullmatch(r"<cuda>/[\w.]+", name)] == ["k.cu"]
    assert len(names) > 1


def test_an_edited_or_newly_shadowed_header_is_seen_at_any_depth(folder, tmp_path):
    files = {"src/k.cu": '#include "a.h"\n__global__ void k(int* out) { *out = V; }'}
    files |= {"src/a.h": '#define NAME "b.h"\n#include NAME', "lib/b.h": '#include "deep/c.h"'}
    path = write(tmp_path, files | {"lib/deep/c.h": "#define V 1"})

    def result():
        return values(jk.Module.from_file(path, include_dirs=[tmp_path / "lib"]).k)

    assert result() == [1]
    before = os.stat(tmp_path / "lib/deep/c.h")
    write(tmp_path, {"lib/deep/c.h": "#define V 2"})
    os.utime(tmp_path / "lib/deep/c.h", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert result() == [2]
    write(tmp_path, {"src/b.h": "#define V 3"})
    assert result() == [3]


@pytest.mark.parametrize(
    "before",
    [
        "#if __has_include(FULL)\n#include FULL // a comment\n#endif",
        "#define HAS(x) __has_include(x)\n#if HAS(<v.h>) && HAS(SHORT)\n#include SHORT\n#endif",
        "#include <climits>\n#if INT_MAX > 32767\n#include SHORT\n#endif",
        "#include <climits>\n#if INT_MAX > 32767\n#define H <v.h>\n#else\n#define H <other.h>\n"
        "#endif\n#include H",
        '#define H "other.h"\n#include "each.h"\n#undef H\n#define H SHORT\n#include "each.h"',
        '# /* odd */ include "{}"',
        '#include_next "{}"',
        '%:include "{}"',
    ],
)
def test_an_edit_is_seen_however_the_header_is_reached(before, tmp_path):
    header = tmp_path / "v.h"
    write(tmp_path, {"other.h": "#define V 7", "each.h": "#undef V\n#include H"})
    settings = {"defines": {"FULL": f'"{header}"', "SHORT": '"v.h"'}, "include_dirs": [tmp_path]}
    for value in (1, 2):
        header.write_text(f"#define V {value}\n")
        assert compute(["V"], before.format(header), **settings) == [value]


def test_a_computed_include_that_is_foreseen_is_cached_and_warns_of_nothing(folder):
    source = "#define H <v.h>\n#include H\n__global__ void k(int* y) { *y = V; }"
    assert jk.Module(source, headers={"v.h": "#define V 1"}).k.log == ""
    assert len(os.listdir(folder)) == 1


def test_an_edit_to_a_library_in_the_toolkit_s_folder_is_seen(tmp_path, monkeypatch):
    found = toolkit.headers()
    shared = found._replace(folders=(*found.folders, str(tmp_path)))
    monkeypatch.setattr(toolkit, "headers", lambda: shared)
    before = "#if __has_include(<lib/a.h>)\n#include <lib/a.h>\n#else\n#define V 0\n#endif"
    assert compute(["V"], before) == [0]
    for value in (1, 2):
        write(tmp_path, {"lib/a.h": '#include "b.h"', "lib/b.h": f"#define V {value}"})
        assert compute(["V"], before) == [value]


def test_an_edit_to_a_file_of_ptxas_options_is_seen(tmp_path):
    cubins = set()
    for level in (0, 3):
        path = write(tmp_path, {"options": f"-O{level}\n"})
        with jk.options(arch="sm_80"):
            cubins.add(jk.Module(SOURCE, options=["-Xptxas", f"-optf={path}"]).fill[1].cubin)
    assert len(cubins) == 2


def test_all_that_decides_a_kernel_is_in_its_key(folder):
    before = '#include "h.h"\n#ifndef B\n#define B 0\n#endif'
    changes = [
        ({}, 1),
        ({"defines": {"B": 10}}, 11),
        ({"options": ["-DB=20"]}, 21),
        ({"options": ["-std=c++20"]}, 101),
        ({"headers": {"h.h": "#define A 2"}}, 2),
    ]
    for settings, value in changes:
        settings = {"headers": {"h.h": "#define A 1"}} | settings
        assert compute(["A + B + 100 * (__cplusplus > 201703)"], before, **settings) == [value]


@needs_seed
@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:-9] + bytes([own[-9] ^ 1]) + own[-8:],
        lambda own, other: other,
    ],
    ids=["empty", "cut short", "one bit", "another kernel"],
)
def test_a_corrupt_entry_is_a_miss_and_is_repaired(damage, folder):
    with jk.options(arch="sm_90a"):
        cubins = [jk.Module(SOURCE).fill[n].cubin for n in (1, 2)]
        first, second = sorted(folder.iterdir())
        whole = first.read_bytes()
        first.write_bytes(damage(whole, second.read_bytes()))
        forget_memory()
        assert jk.Module(SOURCE).fill[1].cubin == cubins[0]
    assert first.read_bytes() == whole


@pytest.mark.parametrize("place", ["file", "file/below", "/proc/none"])
def test_an_unwritable_cache_is_a_miss(place, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path / place))
    assert values(jk.Module(SOURCE).fill[4]) == [4]


def test_a_full_disk_is_a_miss_and_leaves_nothing_behind(folder):
    code = f"""
        import resource, jaxkern as jk
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(".entry" in jk.Module({SOURCE!r}).fill[1].ptx)"""
    assert run_python(code).stdout == "True\n"
    assert os.listdir(folder) == []


def test_the_cache_is_bounded_and_keeps_what_was_used_last(folder, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_MAX_BYTES", "5500")
    folder.mkdir()
    (folder / "notes.txt").write_text("x" * 10000)
    names = [cache.entry_name("entry", "bin", n) for n in range(8)]
    for time, name in enumerate(names):
        cache.store(name, bytes(1000))
        os.utime(folder / name, (time, time))
        forget_memory()
        assert cache.load(names[0]) == bytes(1000)
    assert set(os.listdir(folder)) == {"notes.txt", names[0], *names[4:]}
    assert cache.clear() == 5
    assert os.listdir(folder) == ["notes.txt"]


def test_what_a_killed_writer_left_is_not_read_and_is_cleaned_up(folder):
    name = cache.entry_name("entry", "bin")
    partial = write(folder, {f"{name}.{'0' * 16}.part": "half"})
    assert cache.load(name) is None
    assert cache.entries() == []
    assert partial.exists()  # Its writer may still be at work.
    os.utime(partial, (0, 0))
    assert cache.entries() == []
    assert not partial.exists()


def test_writers_and_readers_of_one_entry_see_it_whole_or_not_at_all(folder):
    name = cache.entry_name("entry", "bin")

    def work(byte):
        for _ in range(20):
            cache.store(name, bytes([byte]) * 100_000)
            data = (folder / name).read_bytes()[32:]
            assert data == data[:1] * 100_000

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert os.listdir(folder) == [name]
