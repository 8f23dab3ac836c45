"""Scalars for TensorBoard."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from resnet.common import files, runtime


class EventLog:
    """On a bucket, where each write uploads the whole file, values wait for `flush`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writer: Any = None
        self._pending: list[tuple[str, float, int]] = []

    def add(self, step: int, values: Mapping[str, object]) -> None:
        self._pending += [(name, value, step) for name, value in values.items() if isinstance(value, float)]
        if not files.is_remote(self._folder):
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        with runtime.on_this_cpu(), files.as_os_errors(self._folder):
            if self._writer is None:
                self._writer = tf.summary.create_file_writer(self._folder, max_queue=2**30, flush_millis=2**30)
            with self._writer.as_default():  # Leaving it flushes.
                for name, value, step in self._pending:
                    tf.summary.scalar(name, value, step)
        self._pending.clear()
