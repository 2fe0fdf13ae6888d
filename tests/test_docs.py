"""Every Python block of the manual runs: a page's blocks in order, in one namespace."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxkern as jk

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- gpu -->\n)?```python\n(.*?)^```$", re.M | re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        code = compile("\n" * text.count("\n", 0, block.start(2)) + block[2], str(page), "exec")
        if not block[1] or jax.default_backend() == "gpu":
            if "import cupy" in block[2]:
                pytest.importorskip("cupy")
            exec(code, namespace)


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
def test_the_tour_s_command_finds_the_line_that_reads_one_element_too_far(tmp_path):
    (tmp_path / "program.py").write_text(OVERRUN)
    (line,) = re.findall(r"^.*compute-sanitizer.*\.py$", (ROOT / "docs/tour.md").read_text(), re.M)
    command = [sys.executable if word == "python" else word for word in shlex.split(line)]
    result = subprocess.run(["env", *command], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"Invalid __global__ read.*\n.* at peek\(.*source.cu:2\n", result.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_reference_names_all_that_is_public():
    reference = (ROOT / "docs/reference.md").read_text()
    public = [name for name in dir(jk) if not name.startswith("_")]
    assert [name for name in public if not re.search(rf"\bjk\.{name}\b", reference)] == []
