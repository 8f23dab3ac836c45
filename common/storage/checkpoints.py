"""A model folder's checkpoints: named arrays in a safetensors file, made valid by a JSON record written after it."""

import dataclasses
import re
import time
import zlib
from typing import Any

import numpy as np
import safetensors.numpy

from resnet.common.base import console
from resnet.common.base.errors import UserError, short_list
from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]
AVERAGE = "average/"  # Before a variable's name: its exponential moving average (EMA).
_RECORD = re.compile(r"model\.ckpt-(\d+)\.json")
_WEIGHTS = re.compile(r"model\.ckpt-(\d+)\.safetensors")
_TEMPORARY = re.compile(r"\.model\.ckpt-\d+\..*\.tmp")
_RECORD_KEYS = ("format_version", "step", "final", "bytes", "crc32")  # Any other key is of the run's state.
_POLL_SECONDS = 0.5
_POLL_SECONDS_ON_A_BUCKET = 5.0


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`state` is what a run needs beside its arrays to go on exactly; `final` marks the end of a run."""

    step: int
    arrays: Arrays
    state: dict[str, Any]
    final: bool = False


@dataclasses.dataclass(frozen=True)
class Best:
    """The best evaluation so far."""

    step: int
    score: float
    metric: str = "top_1_accuracy"


def has_averages(arrays: Arrays) -> bool:
    return any(name.startswith(AVERAGE) for name in arrays)


def model_weights(arrays: Arrays, averaged: bool) -> Arrays:
    """Returns the model's variables, without the optimizer's. With `averaged`, each that has an EMA takes its value."""
    weights = {name: array for name, array in arrays.items() if not name.startswith(("optimizer/", AVERAGE))}
    if not averaged:
        return weights
    return {name: arrays.get(AVERAGE + name, array) for name, array in weights.items()}


class CheckpointFolder:
    """The checkpoints in one model folder, and the record of the best one."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._best_path = files.join(path, "best_checkpoint.json")

    def _record_path(self, step: int) -> str:
        return files.join(self.path, f"model.ckpt-{step}.json")

    def _weights_path(self, step: int) -> str:
        return files.join(self.path, f"model.ckpt-{step}.safetensors")

    def steps(self) -> list[int]:
        """Returns the steps that have a record, in rising order."""
        matches = (_RECORD.fullmatch(name) for name in files.list_dir(self.path))
        return sorted(int(match.group(1)) for match in matches if match)

    def _has_step_after(self, step: int) -> bool:
        return max(self.steps(), default=-1) > step

    def wait_for_step_after(self, step: int, timeout: float) -> bool:
        """Returns whether a later checkpoint came in time."""
        deadline = time.monotonic() + timeout
        interval = _POLL_SECONDS_ON_A_BUCKET if files.is_remote(self.path) else _POLL_SECONDS
        if not self._has_step_after(step):
            console.info(f"Waiting up to {timeout:g} s for a new checkpoint in {self.path}.")
        while not self._has_step_after(step):
            if time.monotonic() >= deadline:
                return False
            time.sleep(min(interval, timeout))
        return True

    def save(self, checkpoint: Checkpoint, keep: int = 0) -> None:
        """Writes a checkpoint, and only then removes all but the newest `keep` and the best. A `keep` of 0 is all."""
        data = safetensors.numpy.save(checkpoint.arrays)
        record = {"step": checkpoint.step, "final": checkpoint.final, "bytes": len(data), "crc32": zlib.crc32(data)}
        try:
            with files.replacing(self._weights_path(checkpoint.step)) as file:
                file.write(data)
            text_files.write_json(self._record_path(checkpoint.step), FORMAT_VERSION, record | checkpoint.state)
        except OSError as error:
            message = f"Cannot save step {checkpoint.step} in {self.path}: {error}."
            earlier_steps = [step for step in self.steps() if step < checkpoint.step]
            if earlier_steps:
                message += f" The checkpoint of step {earlier_steps[-1]} is intact; the same command resumes it."
            raise UserError(message) from None
        if keep:
            self._remove_old(keep)

    def _remove_old(self, keep: int) -> None:
        best = self.best()
        for step in self.steps()[:-keep]:
            if best is None or step != best.step:
                files.remove(self._record_path(step))
                files.remove(self._weights_path(step))

    def load(self, step: int) -> Checkpoint:
        """Returns the checkpoint of a step. Raises UserError if it is damaged, FileNotFoundError if it is missing."""
        record = text_files.read_json(self._record_path(step), FORMAT_VERSION, dict)
        path = self._weights_path(step)
        data = files.read_bytes(path)
        if len(data) != record.get("bytes") or zlib.crc32(data) != record.get("crc32"):
            raise UserError(f"{path} is damaged: its size or checksum is not the one recorded.")
        state = {key: value for key, value in record.items() if key not in _RECORD_KEYS}
        return Checkpoint(step, safetensors.numpy.load(data), state, final=bool(record.get("final")))

    def load_newest(self) -> Checkpoint | None:
        """Returns the newest whole checkpoint, warning of damaged ones; None if the folder has none at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.load(step)
            except text_files.NewerFormatError:
                raise
            except (UserError, FileNotFoundError) as error:
                console.warning(f"Skipping the checkpoint of step {step}: {error}")
        if steps:
            raise UserError(f"Every checkpoint in {self.path} is damaged. Restore one, or use another --model_dir.")
        return None

    def load_named(self, name: str) -> Checkpoint | None:
        """Returns the checkpoint `latest`, `best` or of a step number. Only `latest` gives None if there is none."""
        if name == "latest":
            return self.load_newest()
        if name == "best":
            best = self.best()
            if best is None:
                raise UserError(f"{self.path} has no best checkpoint: its training run made no evaluation.")
            name = str(best.step)
        steps = self.steps()
        if not name.isdecimal() or int(name) not in steps:
            listed = short_list(steps, limit=10) or "(none)"
            raise UserError(f"{self.path} has no checkpoint {name}. It has steps {listed}.")
        return self.load(int(name))

    def clear_after(self, step: int) -> None:
        """Prepares to resume from `step`: removes what a killed save left, and sets damaged checkpoints aside."""
        recorded_steps = self.steps()
        for name in files.list_dir(self.path):
            path = files.join(self.path, name)
            if _TEMPORARY.fullmatch(name):
                files.remove(path)
                continue
            match = _RECORD.fullmatch(name) or _WEIGHTS.fullmatch(name)
            if match is None:
                continue
            file_step = int(match.group(1))
            if file_step not in recorded_steps:
                files.remove(path)
            elif file_step > step:
                files.rename(path, f"{path}.damaged")
        best = self.best()
        if best is not None and best.step > step:
            self.forget_best()

    def forget_best(self) -> None:
        files.remove(self._best_path)

    def best(self) -> Best | None:
        """Returns the best evaluation so far, or None if there has been none."""
        return text_files.read_json_if_there(self._best_path, FORMAT_VERSION, Best)

    def set_best(self, best: Best) -> None:
        text_files.write_json(self._best_path, FORMAT_VERSION, best)

    def offer_best(self, step: int, score: float, metric: str = Best.metric, lower_is_better: bool = False) -> None:
        """Records the evaluation as the best, unless an earlier one by the same metric is better."""
        best = self.best()
        if best is not None and best.metric == metric:
            is_as_good = score <= best.score if lower_is_better else score >= best.score
            if not is_as_good:
                return
        self.set_best(Best(step, score, metric))
