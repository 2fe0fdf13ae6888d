"""Runs the named benchmarks, or all of them, and prints their rows."""

import importlib
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

for name in sys.argv[1:]:
    for row in importlib.import_module(f"benchmarks.{name}").run():
        print(row, f"speedup={row.speedup:.3f}", "" if row.met else "MISS", flush=True)
