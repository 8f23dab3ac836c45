"""Captures profiler traces for TensorBoard's profile tab, in this process or from remote workers."""

import contextlib
import dataclasses
import math
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from resnet.common.base import console
from resnet.common.devices.faults import first_line
from resnet.common.estimator.training import LoopHook, LoopResult, Training, next_multiple
from resnet.common.storage import files

MOST_BYTES_KEPT = 2**30
_MOST_FAILURES = 3
_SECONDS_TO_WAIT_AT_THE_END = 30.0
_OUR_TRACE = re.compile(r"step-\d+")


@dataclasses.dataclass(frozen=True)
class ProfilerOptions:
    """`service` lists the workers' profiler services as HOST:PORT,...; without it this process is traced."""

    every_steps: int = 0
    every_seconds: float = 0.0
    duration_ms: int = 2000
    keep: int = 5
    service: str = ""


class TraceFolder:
    """MODEL_DIR/plugins/profile. Traces that anything else put there are left alone."""

    def __init__(self, model_dir: str, keep: int) -> None:
        self._path, self._keep = files.join(model_dir, "plugins", "profile"), keep

    def take(self, staging: str, step: int) -> str:
        """Moves in the trace that the profiler wrote under `staging`."""
        root, target = files.join(staging, "plugins", "profile"), files.join(self._path, f"step-{step:09d}")
        runs = [files.join(root, run) for run in files.list_dir(root)]
        found = [files.join(run, name) for run in runs for name in files.list_dir(run)]
        if not any(path.endswith(".xplane.pb") for path in found):
            raise OSError(f"no trace arrived in {staging}; a remote worker must be able to write there")
        files.remove(target)
        files.make_dirs(target)
        try:
            for path in found:
                files.copy(path, files.join(target, files.basename(path)))
        except OSError:
            files.remove(target)
            raise
        self._trim(target)
        return target

    def _trim(self, newest: str) -> None:
        ours = [files.join(self._path, name) for name in files.list_dir(self._path) if _OUR_TRACE.fullmatch(name)]
        size = 0
        for count, folder in enumerate(sorted(ours, key=lambda path: (path == newest, path), reverse=True)):
            size += sum(files.stat(files.join(folder, name)).size for name in files.list_dir(folder))
            if count and (count >= self._keep or size > MOST_BYTES_KEPT):
                files.remove(folder)


class TPUProfilerHook(LoopHook):
    """Put it before the hooks that save and evaluate, so that a trace ends with its steps."""

    def __init__(self, model_dir: str, options: ProfilerOptions, writes: bool = True) -> None:
        self._model_dir, self._options, self._writes = model_dir, options, writes
        self._traces = TraceFolder(model_dir, options.keep)
        self._failures = self._attempts = 0
        self._due_step = self._due_time = math.inf
        self._seconds_per_step = math.inf
        self._local: tuple[Callable[[], None], float] | None = None  # What ends the trace, and when.
        self._remote: threading.Thread | None = None
        self._stop_at: int | None = None

    def _schedule(self, step: int) -> None:
        every_steps, every_seconds = self._options.every_steps, self._options.every_seconds
        self._due_step = next_multiple(step, every_steps) if every_steps else math.inf
        self._due_time = time.monotonic() + every_seconds if every_seconds else math.inf

    def begin(self, training: Training) -> None:
        self._schedule(training.step)
        if self._due_step >= training.max_steps and not self._options.every_seconds and not training.finished:
            console.warning(
                f"No trace will be captured: the first would start after step {self._due_step:,}, and the run ends at "
                f"step {training.max_steps:,}. Lower --profile_every_n_steps."
            )

    def next_stop(self, step: int) -> int | None:
        stops = [self._stop_at, next_multiple(step, self._options.every_steps) if self._options.every_steps else None]
        return min((stop for stop in stops if stop and stop > step), default=None)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The profiler's own errors are of many types, and none is worth a run.
            self._failures += 1
            cause = first_line(error) if isinstance(error, tf.errors.OpError) else str(error)
            more = " No more will be tried." if self._failures == _MOST_FAILURES else ""
            console.warning(f"A profiler trace failed, and training goes on: {cause.rstrip('.')}.{more}")

    def before_loop(self, training: Training, compiles: bool) -> None:
        is_due = training.step >= self._due_step or time.monotonic() >= self._due_time
        is_busy = self._local is not None or (self._remote is not None and self._remote.is_alive())
        if self._writes and is_due and not (compiles or is_busy) and self._failures < _MOST_FAILURES:
            self._attempts += 1
            self._schedule(training.step)
            with self._harmless():
                (self._start_remote if self._options.service else self._start_local)(training)
        steps = math.ceil(max(self._local[1] - time.monotonic(), 1e-3) / self._seconds_per_step) if self._local else 0
        steps = int(training.agree(steps))  # Every worker must make the same loops.
        self._stop_at = training.step + steps if steps else None

    def _start_local(self, training: Training) -> None:
        staging, step = tempfile.TemporaryDirectory(), training.step
        stop = training.engine.start_trace(staging.name)

        def end() -> None:
            with self._harmless(), staging:
                stop()
                self._announce(self._traces.take(staging.name, step))

        self._local = end, time.monotonic() + self._options.duration_ms / 1000

    def _start_remote(self, training: Training) -> None:
        step = training.step

        def capture() -> None:
            staging = files.join(files.absolute(self._model_dir), ".profiling")  # Each worker writes its own file.
            with self._harmless():
                try:
                    tf.profiler.experimental.client.trace(
                        self._options.service, staging, self._options.duration_ms, num_tracing_attempts=1
                    )
                    self._announce(self._traces.take(staging, step))
                finally:
                    files.remove(staging)

        self._remote = threading.Thread(target=capture, daemon=True)
        self._remote.start()

    def _announce(self, path: str) -> None:
        console.info(f"Wrote a profiler trace to {path}.")

    def _stop_local(self) -> None:
        if self._local is not None:
            (end, _), self._local = self._local, None
            end()

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        self._seconds_per_step = loop.seconds / loop.steps
        if self._local is not None and (training.finished or time.monotonic() >= self._local[1]):
            self._stop_local()
        if training.finished and self._writes and self._options.every_seconds and not self._attempts:
            console.warning("No trace was captured: training took less than --profile_every_n_secs.")

    def close(self) -> None:
        self._stop_local()
        if self._remote is not None:
            self._remote.join(self._options.duration_ms / 1000 + _SECONDS_TO_WAIT_AT_THE_END)
            if self._remote.is_alive():
                console.warning(f"Gave up waiting for a profiler trace from {self._options.service}.")
