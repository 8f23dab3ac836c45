"""The rows of a run, in metrics.jsonl and training_log.csv, and as scalars for TensorBoard."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from resnet.common.base import runtime
from resnet.common.base.runtime import tf
from resnet.common.storage import files, text_files

Row = dict[str, Any]


def read_rows(model_dir: str) -> list[Row]:
    """Returns the rows of metrics.jsonl, without one that a kill cut short; [] if there is no such file."""
    path = files.join(model_dir, "metrics.jsonl")
    if not files.exists(path):
        return []
    rows = []
    for line in files.read_bytes(path).splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


class RunLog:
    """Appends rows to both files. On a bucket, where an append uploads the whole file, rows wait for `flush`."""

    def __init__(self, model_dir: str, columns: Sequence[str]) -> None:
        self._model_dir = model_dir
        self._columns = columns
        self._jsonl = files.join(model_dir, "metrics.jsonl")
        self._csv = files.join(model_dir, "training_log.csv")
        self._pending: list[Row] = []

    def _as_jsonl(self, rows: Sequence[Row]) -> str:
        return "".join(json.dumps(row) + "\n" for row in rows)

    def _as_csv(self, rows: Sequence[Row], header: bool) -> str:
        lines = []
        if header:
            lines.append(text_files.csv_line(self._columns))
        for row in rows:
            cells = [row.get(column, "") for column in self._columns]
            lines.append(text_files.csv_line(cells))
        return "".join(lines)

    def rewind(self, step: int) -> list[Row]:
        """Drops the rows after `step`, which a resumed run writes again, and returns the others."""
        rows = [row for row in read_rows(self._model_dir) if row["step"] <= step]
        files.write_text(self._jsonl, self._as_jsonl(rows))
        files.write_text(self._csv, self._as_csv(rows, header=True))
        return rows

    def add(self, row: Mapping[str, Any]) -> None:
        self._pending.append(dict(row))
        if not files.is_remote(self._model_dir):
            self.flush()

    def flush(self) -> None:
        if self._pending:
            files.append_text(self._jsonl, self._as_jsonl(self._pending))
            files.append_text(self._csv, self._as_csv(self._pending, header=not files.exists(self._csv)))
            self._pending.clear()


class EventLog:
    """Writes scalars for TensorBoard. On a bucket, where each write uploads the whole file, values wait for `flush`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writer: Any = None
        self._pending: list[tuple[str, float, int]] = []

    def add(self, step: int, values: Mapping[str, object]) -> None:
        """Logs those of the values that are floats."""
        for name, value in values.items():
            if isinstance(value, float):
                self._pending.append((name, value, step))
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
