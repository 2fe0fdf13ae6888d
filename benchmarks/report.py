"""Turns the rows of benchmarks into sections of docs/benchmarks.md, and that page into a chart."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.harness import Row

_UNITS = {
    "s": [("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)],
    "B": [("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)],
}
_LONGEST_BAR = 1000  # A larger ratio would squeeze all the others.


def print_section(topic: str) -> None:
    """Runs a topic. Its docstring gives the title, as its first sentence, and the method."""
    import jax

    module = importlib.import_module(f"benchmarks.{topic}")
    if jax.default_backend() != module.NEEDS:
        print(f"Skipped {topic}: it needs a GPU.", file=sys.stderr)
        return
    title, method = re.split(r"\.(?:\s+|$)", inspect.getdoc(module), maxsplit=1)
    if not (rows := list(module.run())):
        print(f"Skipped {topic}: this machine lacks what it measures.", file=sys.stderr)
        return
    paragraphs = [textwrap.fill(" ".join(text.split()), 110) for text in method.split("\n\n")]
    print(f"\n## {title}", *filter(None, paragraphs), sep="\n\n")
    print(f"\n`python -m benchmarks {topic}`, on {_hardware()}, with jax {jax.__version__}:\n")
    print("| Work | jaxkern | Against | Theirs | Ratio | Target | |\n|---|---|---|---|---|---|---|")
    print(*map(_line, rows), sep="\n")


def _hardware() -> str:
    import jax

    if jax.default_backend() == "gpu":
        return f"an {jax.devices()[0].device_kind}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"the CPU ({names[0]})" if names else "the CPU"


def _line(row: Row) -> str:
    verdict = "" if row.target is None else "met" if row.met else "**missed**"
    target = "" if row.target is None else _number(row.target)
    ours, theirs = _amount(row.ours, row.unit), _amount(row.rival, row.unit)
    cells = [row.name, ours, row.rival_name, theirs, _number(row.speedup), target, verdict]
    return f"| {' | '.join(cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _amount(value: float, unit: str) -> str:
    name, size = next((pair for pair in _UNITS[unit] if value >= pair[1]), _UNITS[unit][-1])
    return f"{_number(value / size)} {name}"


def update(page: Path, sections: dict[str, str]) -> None:
    """Replaces the sections of those topics, keeps all else, and draws the chart again."""
    parts = re.split(r"^(?=## )", page.read_text(), flags=re.MULTILINE)
    for topic, section in sections.items():
        command = f"`python -m benchmarks {topic}`, on"
        at = next((i for i, part in enumerate(parts) if command in part), len(parts))
        parts[at : at + 1] = [section]
    text = "\n\n".join(part.strip() for part in parts) + "\n"
    page.write_text(text)
    _draw(text, page.with_suffix(".svg"))


def _draw(page: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    lines = re.findall(r"^\| (.*) \| (?:met|\*\*missed\*\*) \|$", page, flags=re.MULTILINE)
    rows = [line.split(" | ") for line in reversed(lines)]
    labels = [f"{row[0]}, against {row[2]}".replace("`", "") for row in rows]
    ratios, targets = ([float(row[i].replace(",", "")) for row in rows] for i in (4, 5))
    colours = ["tab:blue" if r >= t else "tab:red" for r, t in zip(ratios, targets, strict=True)]
    places = range(len(rows))
    figure = Figure(figsize=(6, 1 + 0.22 * len(rows)))
    axes = figure.subplots()
    axes.barh(places, [min(r, _LONGEST_BAR) - 1 for r in ratios], left=1, color=colours)
    values = axes.secondary_yaxis("right")
    values.set_yticks(places, [row[4] for row in rows], fontsize=8)
    axes.scatter(targets, places, marker="|", color="black", zorder=3, label="target")
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set_yticks(places, labels, fontsize=8)
    axes.set(xscale="log", xlabel="their cost / jaxkern's (right is better)", ylim=(-1, len(rows)))
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxkern"}):
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})
