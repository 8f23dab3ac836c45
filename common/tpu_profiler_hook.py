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


@dataclasses.dataclass(frozen=True)
class _LocalTrace:
    """A trace of this process that is being captured."""

    end: Callable[[], None]
    deadline: float  # By time.monotonic().


def _folder_bytes(folder: str) -> int:
    return sum(files.stat(files.join(folder, name)).size for name in files.list_dir(folder))


class TraceFolder:
    """MODEL_DIR/plugins/profile. Traces that anything else put there are left alone."""

    def __init__(self, model_dir: str, keep: int) -> None:
        self._path = files.join(model_dir, "plugins", "profile")
        self._keep = keep

    def take(self, staging: str, step: int) -> str:
        """Copies in the trace that the profiler wrote under `staging`, and returns its folder. Raises OSError."""
        staged_root = files.join(staging, "plugins", "profile")
        staged_files = []
        for run in files.list_dir(staged_root):
            run_folder = files.join(staged_root, run)
            staged_files += [files.join(run_folder, name) for name in files.list_dir(run_folder)]
        if not any(path.endswith(".xplane.pb") for path in staged_files):
            raise OSError(f"no trace arrived in {staging}; a remote worker must be able to write there")
        target = files.join(self._path, f"step-{step:09d}")
        files.remove(target)
        files.make_dirs(target)
        try:
            for path in staged_files:
                files.copy(path, files.join(target, files.basename(path)))
        except OSError:
            files.remove(target)
            raise
        self._remove_old(target)
        return target

    def _remove_old(self, newest: str) -> None:
        """Keeps `newest` whatever its size, and the latest of our other traces within both limits."""
        ours = [files.join(self._path, name) for name in files.list_dir(self._path) if _OUR_TRACE.fullmatch(name)]
        others = sorted((folder for folder in ours if folder != newest), reverse=True)
        total_bytes = _folder_bytes(newest)
        for count, folder in enumerate(others, start=2):
            total_bytes += _folder_bytes(folder)
            if count > self._keep or total_bytes > MOST_BYTES_KEPT:
                files.remove(folder)


class TPUProfilerHook(LoopHook):
    """Captures a trace every so many steps or seconds. Of several workers, only the one that `writes` does.

    Put it before the hooks that save and evaluate, so that a trace ends with its steps.
    """

    def __init__(self, model_dir: str, options: ProfilerOptions, writes: bool = True) -> None:
        self._model_dir = model_dir
        self._options = options
        self._writes = writes
        self._traces = TraceFolder(model_dir, options.keep)
        self._attempts = 0
        self._failures = 0
        self._due_step: float = math.inf
        self._due_time = math.inf
        self._seconds_per_step = math.inf
        self._local: _LocalTrace | None = None
        self._remote: threading.Thread | None = None
        self._stop_at: int | None = None  # The step at which the local trace should have lasted long enough.

    def _schedule(self, step: int) -> None:
        """Sets when the next trace is due."""
        if self._options.every_steps:
            self._due_step = next_multiple(step, self._options.every_steps)
        if self._options.every_seconds:
            self._due_time = time.monotonic() + self._options.every_seconds

    def begin(self, training: Training) -> None:
        self._schedule(training.step)
        if self._due_step >= training.max_steps and not self._options.every_seconds and not training.finished:
            console.warning(
                f"No trace will be captured: the first would start after step {self._due_step:,}, and the run ends at "
                f"step {training.max_steps:,}. Lower --profile_every_n_steps."
            )

    def next_stop(self, step: int) -> int | None:
        stops = []
        if self._stop_at is not None and self._stop_at > step:
            stops.append(self._stop_at)
        if self._options.every_steps:
            stops.append(next_multiple(step, self._options.every_steps))
        return min(stops, default=None)

    @contextlib.contextmanager
    def _failures_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The profiler's own errors are of many types, and none is worth a run.
            self._failures += 1
            cause = first_line(error) if isinstance(error, tf.errors.OpError) else str(error)
            message = f"A profiler trace failed, and training goes on: {cause.rstrip('.')}."
            if self._failures == _MOST_FAILURES:
                message += " No more will be tried."
            console.warning(message)

    def _should_start(self, step: int) -> bool:
        if not self._writes or self._failures >= _MOST_FAILURES:
            return False
        is_due = step >= self._due_step or time.monotonic() >= self._due_time
        is_capturing = self._local is not None or (self._remote is not None and self._remote.is_alive())
        return is_due and not is_capturing

    def _steps_left_to_trace(self) -> int:
        """Returns the steps that should fill the rest of the local trace, or 0 if there is none."""
        if self._local is None:
            return 0
        seconds_left = max(self._local.deadline - time.monotonic(), 1e-3)
        return math.ceil(seconds_left / self._seconds_per_step)

    def before_loop(self, training: Training, compiles: bool) -> None:
        if not compiles and self._should_start(training.step):
            self._attempts += 1
            self._schedule(training.step)
            with self._failures_as_warnings():
                if self._options.service:
                    self._start_remote(training)
                else:
                    self._start_local(training)
        steps = int(training.agree(self._steps_left_to_trace()))  # Every worker must make the same loops.
        self._stop_at = training.step + steps if steps else None

    def _start_local(self, training: Training) -> None:
        step = training.step
        staging = tempfile.TemporaryDirectory()
        stop = training.engine.start_trace(staging.name)

        def end() -> None:
            with self._failures_as_warnings(), staging:
                stop()
                self._announce(self._traces.take(staging.name, step))

        self._local = _LocalTrace(end, deadline=time.monotonic() + self._options.duration_ms / 1000)

    def _start_remote(self, training: Training) -> None:
        step = training.step

        def capture() -> None:
            staging = files.join(files.absolute(self._model_dir), ".profiling")  # Each worker writes its own file.
            with self._failures_as_warnings():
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
        trace = self._local
        self._local = None
        if trace is not None:
            trace.end()

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        self._seconds_per_step = loop.seconds / loop.steps
        if self._local is not None and (training.finished or time.monotonic() >= self._local.deadline):
            self._stop_local()
        if training.finished and self._writes and self._options.every_seconds and not self._attempts:
            console.warning("No trace was captured: training took less than --profile_every_n_secs.")

    def close(self) -> None:
        self._stop_local()
        if self._remote is not None:
            self._remote.join(self._options.duration_ms / 1000 + _SECONDS_TO_WAIT_AT_THE_END)
            if self._remote.is_alive():
                console.warning(f"Gave up waiting for a profiler trace from {self._options.service}.")
