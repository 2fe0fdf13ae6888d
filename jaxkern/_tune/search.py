"""Compiles configurations in parallel, times each, and lets the fastest race again."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from jaxkern._toolchain import cache
from jaxkern._tune.trial import Trial, recall, remember

Advance = Callable[[], object]

_BATCH_PER_WORKER = 4
_SAMPLES, _FINAL_SAMPLES = 5, 15
_SECONDS, _FINAL_SECONDS = 0.25, 2.0  # No further round of samples begins after so long.
_FINALISTS = 6
_CLOSE, _HOPELESS = 1.15, 1.4  # as multiples of the best time


def search(name: str, trials: Sequence[Trial]) -> None:
    """Gives every trial its seconds or its error.

    Nothing compiles while anything is timed. Working in batches bounds the programs in memory, and
    the work that an interruption loses.
    """
    workers = min(32, len(os.sched_getaffinity(0)))
    size = workers * _BATCH_PER_WORKER
    with _progress(name, 2 * len(trials)) as advance:
        for start in range(0, len(trials), size):
            batch = trials[start : start + size]
            _prepare(batch, workers, advance)
            for trial in batch:
                _measure(trial, min(_times(trials).values(), default=math.inf))
                advance()
            for trial in set(trials[: start + size]).difference(_finalists(trials)):
                trial.unload()
        _decide(_finalists(trials))


def _prepare(trials: Sequence[Trial], workers: int, advance: Advance) -> None:
    pool = ThreadPoolExecutor(workers, thread_name_prefix="jaxkern-tune")
    try:
        futures = [pool.submit(contextvars.copy_context().run, t.prepare) for t in trials]
        for future in as_completed(futures):
            future.result()
            advance()
    finally:
        pool.shutdown(cancel_futures=True)


def _measure(trial: Trial, best: float) -> None:
    trial.check()
    if trial.error is None and not trial.recall_time():  # An equal program may just have run.
        for seconds in _race([trial], _SAMPLES, _SECONDS, _HOPELESS * best).values():
            trial.keep(seconds)


def _times(trials: Sequence[Trial]) -> dict[Trial, float]:
    return {t: t.seconds for t in trials if t.error is None and t.seconds is not None}


def _finalists(trials: Sequence[Trial]) -> list[Trial]:
    times = _times(trials)
    limit = _CLOSE * min(times.values(), default=math.inf)
    return [t for t in sorted(times, key=times.__getitem__)[:_FINALISTS] if times[t] <= limit]


def _decide(finalists: Sequence[Trial]) -> None:
    """Times close rivals again, since their first times may be minutes or days apart."""
    if len(finalists) < 2:
        return
    entry = cache.entry_name("final", "tuning", sorted(trial.key for trial in finalists))
    times = recall(entry)
    if times is None:
        times = {t.key: s for t, s in _race(finalists, _FINAL_SAMPLES, _FINAL_SECONDS).items()}
        remember(entry, times)
    # If the machine has slowed down since, that must not hand the win to one that did not race.
    scale = min(1, (finalists[0].seconds or 0) / min(times.values(), default=1))
    for trial in finalists:
        if trial.key in times:
            trial.seconds = scale * times[trial.key]


def _race(
    trials: Sequence[Trial], rounds: int, seconds: float, limit: float = math.inf
) -> dict[Trial, float]:
    """The time of each trial that runs. They take turns, so that drift hits all alike.

    One that is over the `limit` in its first two samples gets no more.
    """
    watches = {}
    for trial in trials:
        with trial.running():
            watches[trial] = trial.stopwatch()
    deadline = time.perf_counter() + seconds
    for done in range(rounds):
        if done and time.perf_counter() > deadline:
            break
        for trial, watch in watches.items():
            if trial.error is None and (done < 2 or watch.seconds <= limit):
                with trial.running():
                    watch.sample()
    return {trial: watch.seconds for trial, watch in watches.items() if trial.error is None}


@contextlib.contextmanager
def _progress(name: str, steps: int) -> Iterator[Advance]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from tqdm import tqdm

    shape = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc=f"Tuning {name}", total=steps, bar_format=shape, smoothing=0) as bar:
        yield bar.update
