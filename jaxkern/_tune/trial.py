"""One configuration on its way from source to a time, and what the disk remembers of it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import jax

from jaxkern._arguments import scalars
from jaxkern._errors import Error
from jaxkern._toolchain import cache
from jaxkern._tune import keys
from jaxkern._tune.call import TunedCall
from jaxkern._tune.expected import Expected
from jaxkern._tune.results import Result, spell
from jaxkern._tune.timing import Run, Stopwatch


class Trial:
    """Keyed by its lowered program, which holds the kernels' code, the launches and the shapes.

    A time and a verdict on the answer are kept apart, since only the verdict depends on the values.
    A crash is kept with the values that caused it. Other failures are not kept, since memory may be
    freed and a compiler installed.
    """

    def __init__(self, call: TunedCall, config: dict[str, Any], expected: Expected | None) -> None:
        self.config = config
        self.key = ""
        self.seconds: float | None = None
        self.error: str | None = None
        self.cause: Exception | None = None
        self._call, self._expected = call, expected
        self._run: Run | None = None
        self._poisoned_run: Run | None = None

    def result(self) -> Result:
        return Result(self.config, None if self.error else self.seconds, self.error)

    def prepare(self) -> None:
        """Compiles what is still to be run, in any thread."""
        with self._recording():
            lowered = self._call.lower(self.config)
            text = lowered.lowered.as_text()
            mark = "" if keys.is_self_contained(text) else os.urandom(16).hex()  # never met again
            self.key = cache.entry_name("", "", text, lowered.constants, self._call.setting, mark)
            crash = recall(self._crash_entry())
            if crash and crash["values"] == self._call.values:
                self.error = crash["error"]
                return
            verdict = recall(self._verdict_entry(self._expected)) if self._expected else ""
            if verdict:
                self.error = verdict
                return
            if not self.recall_time():
                self._run = self._call.compile(lowered)
            if verdict is None:
                with scalars.poisoning(scalars.NAN):
                    self._poisoned_run = self._call.compile(self._call.lower(self.config))

    def check(self) -> None:
        """Runs it on poisoned outputs, which cannot still hold an earlier, right answer."""
        run, self._poisoned_run = self._poisoned_run, None
        if run and self._expected:
            with self.running():
                self.error = self._expected.mismatch(jax.block_until_ready(run()))
                remember(self._verdict_entry(self._expected), self.error or "")

    def stopwatch(self) -> Stopwatch:
        self._run = self._run or self._call.compile(self._call.lower(self.config))
        return Stopwatch(self._run, self._call.devices)

    def recall_time(self) -> bool:
        self.seconds = recall(self._time_entry())
        return self.seconds is not None

    def keep(self, seconds: float) -> None:
        self.seconds = seconds
        remember(self._time_entry(), seconds)

    def unload(self) -> None:
        self._run = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Records an error at run time, and raises if the device has not survived it."""
        values = self._call.values  # After a crash they cannot be read.
        with self._recording():
            yield
        if self.cause is None or _is_alive(self._call.devices[0]):
            return
        entry = self._crash_entry()
        path = os.path.join(cache.directory(), entry)
        error = f"It crashed the GPU in an earlier run ({path}): {self.error}"
        remember(entry, {"values": values, "error": error})
        raise Error(
            f"{self._call.name} crashed the GPU with {spell(self.config)}: {self.error}\n"
            "  CUDA cannot recover in this process. Run again to resume without that "
            "configuration, or tune on the CPU to find the faulty line."
        ) from self.cause

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error, self.cause = f"{type(error).__name__}: {error}", error

    def _time_entry(self) -> str:
        return cache.entry_name("time", "tuning", self.key)

    def _verdict_entry(self, expected: Expected) -> str:
        return cache.entry_name("verdict", "tuning", self.key, self._call.values, expected.digest)

    def _crash_entry(self) -> str:
        return cache.entry_name("crash", "tuning", self.key)


def recall(entry: str) -> Any:
    data = cache.load(entry)
    return None if data is None else json.loads(data)


def remember(entry: str, value: Any) -> None:
    cache.store(entry, json.dumps(value).encode())


def _is_alive(device: Any) -> bool:
    try:
        return int(jax.device_put(1, device) + 1) == 2
    except (RuntimeError, ValueError):
        return False
