"""Runs random programs, and prints each one that goes wrong.

They are the JAX programs of tests/fuzzing.py, or with --derivatives the kernels of tests/twins.
"""

from __future__ import annotations

import argparse
import faulthandler
import json
import os
import queue
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

HUNG_SECONDS = 120


def shrink(program: Any, fault: str) -> str:
    """Drops statements for as long as the same kind of fault remains, and shows what is left."""
    candidates = program.simpler()
    while candidate := next(candidates, None):
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        found = candidate.fault()
        if found and found.split()[0] == fault.split()[0]:
            program, fault, candidates = candidate, found, candidate.simpler()
    return f"It shrinks to:\n{program}\n\n# Its twin\n{program.kernel.twin}\n\n{fault}"


def work(arguments: argparse.Namespace) -> None:
    """Answers each seed on its input with two lines: the program, and then how it went."""
    if arguments.derivatives:
        from twins.program import Program
    else:
        from fuzzing import Program

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a kernel prints must not pass for an answer.
    if arguments.without_barriers:
        from jaxkern._call import custom_call

        assert callable(custom_call.fenced)
        custom_call.fenced = list
    for line in sys.stdin:
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        program = Program(int(line))
        print(json.dumps(str(program)), file=answers, flush=True)
        try:
            fault = program.fault()
            if fault and arguments.shrink:
                fault += f"\n\n{shrink(program, fault)}"
            print(json.dumps([fault, False]), file=answers, flush=True)
        except Exception as error:
            fault = "".join(traceback.format_exception_only(error))
            print(json.dumps([fault, True]), file=answers, flush=True)
            os._exit(1)  # The CUDA context may be ruined, and JAX can hang on its way out then.


def supervise(seeds: queue.SimpleQueue[int | None], deadline: float) -> list[bool]:
    """Feeds a worker, and replaces it whenever it dies. Says of each program if it was right."""
    outcomes, worker = [], None
    while time.monotonic() < deadline and (seed := seeds.get()) is not None:
        worker = worker or subprocess.Popen(
            [sys.executable, *sys.argv, "--worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(seed, file=worker.stdin, flush=True)
        if not (program := worker.stdout.readline()):
            raise SystemExit(f"A worker ended before it had written the program of seed {seed}.")
        answer = worker.stdout.readline()
        fault, has_ended = json.loads(answer) if answer else ("The process died.", True)
        outcomes.append(fault is None)
        if fault:
            print(f"{json.loads(program)}\n{fault}\n", flush=True)
        if has_ended:
            worker.communicate()
            worker = None
    if worker:
        worker.communicate()
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="one past the last seed")
    parser.add_argument("--workers", type=int, default=1, help="processes, which share the GPU")
    parser.add_argument("--seconds", type=float, default="inf", help="start no program after this")
    parser.add_argument(
        "--derivatives", action="store_true", help="compare random kernels with their JAX twins"
    )
    parser.add_argument("--shrink", action="store_true", help="make each failing kernel small")
    parser.add_argument(
        "--without-barriers",
        action="store_true",
        help="let XLA fuse slices into the calls, to see that the programs catch it",
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments)
    if arguments.workers < 1 or not 0 <= arguments.first < arguments.end:
        parser.error("give at least one worker, and seeds with 0 <= first < end")
    if arguments.shrink and not arguments.derivatives:
        parser.error("only kernels shrink: give --derivatives too")

    seeds: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for seed in [*range(arguments.first, arguments.end), *[None] * arguments.workers]:
        seeds.put(seed)
    start = time.monotonic()
    with ThreadPoolExecutor(arguments.workers) as pool:
        deadlines = [start + arguments.seconds] * arguments.workers
        runs = pool.map(lambda deadline: supervise(seeds, deadline), deadlines)
        outcomes = [outcome for run in runs for outcome in run]
    seconds = time.monotonic() - start
    print(f"{outcomes.count(False)} of {len(outcomes)} programs went wrong, in {seconds:.0f} s.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
