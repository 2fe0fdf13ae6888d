"""Every Python block of the manual runs: a page's blocks in order, in one namespace.

A `text` block shows what the nearest code above it prints, and is compared with that.
"""

import itertools
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxkern as jk
from jaxkern._cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- gpu -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


def examples(page):
    """The page's blocks of code, each with the text shown as its output, or None."""
    blocks = list(BLOCK.finditer(page.read_text()))
    for block, following in itertools.zip_longest(blocks, blocks[1:]):
        if block[2] != "text":
            yield block, following[3] if following and following[2] == "text" else None


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    blocks = [(block, shown) for block, shown in examples(page) if block[2] == "python"]
    assert len(blocks) == text.count("```python")
    for block, shown in blocks:
        code = compile("\n" * text.count("\n", 0, block.start(3)) + block[3], str(page), "exec")
        if block[1] and jax.default_backend() != "gpu":
            continue
        if "import cupy" in block[3]:
            pytest.importorskip("cupy")
        capfd.readouterr()
        exec(code, namespace)
        if shown is not None:
            assert capfd.readouterr().out == shown


KERNELS = """
__constant__ float weights[4];
template <class T> __global__ void scale(const T* x, T a, T* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = a * weights[n % 4] * x[threadIdx.x];
}
template __global__ void scale<float>(const float*, float, float*, int);
"""
COMMANDS = [
    (block[3], shown)
    for page in PAGES
    for block, shown in examples(page)
    if shown is not None and block[2] == "sh"
]


@pytest.mark.parametrize(("command", "shown"), COMMANDS, ids=[c.strip() for c, _ in COMMANDS])
def test_a_command_prints_what_is_shown(command, shown, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels.cu").write_text(KERNELS)
    for line in "jaxkern compile kernels.cu --arch sm_90a -o kernels.cubin", command:
        capfd.readouterr()
        program, *arguments = shlex.split(line)
        assert program == "jaxkern" and main(arguments) == 0
    registers = re.compile(r"registers: \d+")  # Their number depends on the compiler's version.
    assert registers.sub("", capfd.readouterr().out) == registers.sub("", shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_output_that_a_page_shows_escapes_comparison(page):
    compared = [b for b, shown in examples(page) if shown and b[2] in ("python", "sh")]
    shown = [block for block in BLOCK.finditer(page.read_text()) if block[2] in ("text", "")]
    assert len(compared) == len(shown) or page.name == "architecture.md"  # which has diagrams


OVERRUN = """
import jax.numpy as jnp, jaxkern as jk
cu = jk.Module('''__global__ void peek(const int* x, int* y, int i) {
  *y = x[i];
}''', options=["-lineinfo"])
neighbours = [jnp.arange(2**20) + i for i in range(8)]
cu.peek(1, 1)(neighbours[4], jk.out(1), 2**20).block_until_ready()
"""


@pytest.mark.gpu
@pytest.mark.no_sanitizer
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_manual_s_command_finds_the_line_that_reads_one_element_too_far(tmp_path):
    (tmp_path / "program.py").write_text(OVERRUN)
    page = (ROOT / "docs/faults.md").read_text()
    (line,) = re.findall(r"^.*compute-sanitizer.*\.py$", page, re.M)
    command = [sys.executable if word == "python" else word for word in shlex.split(line)]
    result = subprocess.run(["env", *command], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"Invalid __global__ read.*\n.* at peek\(.*source.cu:2\n", result.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_a_generated_section_of_the_benchmarks_ends_with_its_table():
    page = (ROOT / "docs/benchmarks.md").read_text()
    tables = re.findall(
        r"^`python -m benchmarks \w+`, on .*?:\n(.*?)(?=^## |\Z)", page, re.M | re.S
    )
    assert tables
    assert [line for line in "".join(tables).splitlines() if line and line[0] != "|"] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}) |" not in readme] == []


def test_the_reference_names_all_that_is_public():
    reference = (ROOT / "docs/reference.md").read_text()
    public = [name for name in dir(jk) if not name.startswith("_")]
    assert [name for name in public if not re.search(rf"\bjk\.{name}\b", reference)] == []
