"""Runs benchmarks, each topic in a process of its own, and prints their tables."""

from __future__ import annotations

import argparse
import ast
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import report

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs/benchmarks.md"


def needs() -> dict[str, str]:
    """The backend of each topic, read without importing it."""
    return {
        path.stem: ast.literal_eval(line.partition("=")[2].strip())
        for path in sorted(FOLDER.glob("*.py"))
        for line in path.read_text().splitlines()
        if line.startswith("NEEDS =")
    }


def measure(topic: str, backend: str) -> str | None:
    """The topic's section of the page, or None if it failed or cannot run here."""
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    if backend == "cpu":
        env["JAX_PLATFORMS"] = "cpu"
    code = f"from benchmarks.report import print_section; print_section({topic!r})"
    command = [sys.executable, "-c", code]
    child = subprocess.run(command, env=env, cwd=FOLDER.parent, stdout=subprocess.PIPE, text=True)
    print(child.stdout, flush=True)
    _, heading, section = child.stdout.partition("\n## ")
    return heading.lstrip() + section if child.returncode == 0 else None


def main() -> None:
    backends = needs()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"of {', '.join(backends)}; by default all")
    parser.add_argument(
        "--write", action="store_true", help="update docs/benchmarks.md and its chart"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(backends):
        parser.error(f"no such topic: {', '.join(unknown)}")
    sections = {topic: measure(topic, backends[topic]) for topic in arguments.topics or backends}
    if arguments.write:
        report.update(PAGE, {topic: text for topic, text in sections.items() if text})
    if failed := [topic for topic, text in sections.items() if text is None]:
        sys.exit(f"Failed: {', '.join(failed)}")


main()
