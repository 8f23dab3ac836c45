"""A model folder's checkpoints: named arrays in a safetensors file, made valid by a JSON record written after it."""

import dataclasses
import re
import time
import zlib
from typing import Any

import numpy as np
import safetensors.numpy

from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]
AVERAGE = "average/"  # Before a variable's name: its moving average.
_RECORD = re.compile(r"model\.ckpt-(\d+)\.json")
_LEFTOVER = re.compile(r"\.model\.ckpt-\d+\..*\.tmp")
_WEIGHTS = re.compile(r"model\.ckpt-(\d+)\.safetensors")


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
    """The model's own variables. With `averaged`, each that has a moving average takes its value."""
    own = {name: array for name, array in arrays.items() if not name.startswith(("optimizer/", AVERAGE))}
    return {name: arrays.get(AVERAGE + name, array) for name, array in own.items()} if averaged else own


class CheckpointFolder:
    def __init__(self, path: str) -> None:
        self.path, self._best_path = path, files.join(path, "best_checkpoint.json")

    def _file(self, step: int, extension: str) -> str:
        return files.join(self.path, f"model.ckpt-{step}.{extension}")

    def steps(self) -> list[int]:
        matches = (_RECORD.fullmatch(name) for name in files.list_dir(self.path))
        return sorted(int(match.group(1)) for match in matches if match)

    def wait_for_step_after(self, step: int, timeout: float) -> bool:
        """Returns whether a later checkpoint came in time."""
        deadline = time.monotonic() + timeout
        if max(self.steps(), default=-1) <= step:
            console.info(f"Waiting up to {timeout:g} s for a new checkpoint in {self.path}.")
        while max(self.steps(), default=-1) <= step:
            if time.monotonic() >= deadline:
                return False
            time.sleep(min(5.0 if files.is_remote(self.path) else 0.5, timeout))
        return True

    def save(self, checkpoint: Checkpoint, keep: int = 0) -> None:
        """Writes a checkpoint, and only then removes all but the newest `keep` and the best."""
        data = safetensors.numpy.save(checkpoint.arrays)
        record = {"step": checkpoint.step, "final": checkpoint.final, "bytes": len(data), "crc32": zlib.crc32(data)}
        try:
            with files.replacing(self._file(checkpoint.step, "safetensors")) as file:
                file.write(data)
            text_files.write_json(self._file(checkpoint.step, "json"), FORMAT_VERSION, record | checkpoint.state)
        except OSError as error:
            earlier = [step for step in self.steps() if step < checkpoint.step]
            kept = f" The checkpoint of step {earlier[-1]} is intact; the same command resumes it." if earlier else ""
            raise UserError(f"Cannot save step {checkpoint.step} in {self.path}: {error}.{kept}") from None
        best = self.best()
        for step in self.steps()[:-keep] if keep else []:
            if best is None or step != best.step:
                files.remove(self._file(step, "json"))
                files.remove(self._file(step, "safetensors"))

    def load(self, step: int) -> Checkpoint:
        record = text_files.read_json(self._file(step, "json"), FORMAT_VERSION, dict)
        path = self._file(step, "safetensors")
        data = files.read_bytes(path)
        if (len(data), zlib.crc32(data)) != (record.pop("bytes", None), record.pop("crc32", None)):
            raise UserError(f"{path} is damaged: its size or checksum is not the one recorded.")
        state = {key: value for key, value in record.items() if key not in ("format_version", "step", "final")}
        return Checkpoint(step, safetensors.numpy.load(data), state, bool(record.get("final")))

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
        """Loads `latest`, `best` or a step number."""
        if name == "latest":
            return self.load_newest()
        if name == "best":
            best = self.best()
            if best is None:
                raise UserError(f"{self.path} has no best checkpoint: its training run made no evaluation.")
            name = str(best.step)
        if not name.isdecimal() or int(name) not in self.steps():
            raise UserError(f"{self.path} has no checkpoint {name}. It has steps {some(self.steps(), 10) or '(none)'}.")
        return self.load(int(name))

    def clear_after(self, step: int) -> None:
        """Prepares to resume from `step`: removes what a killed save left, and sets damaged checkpoints aside."""
        whole = self.steps()
        for name in files.list_dir(self.path):
            path, match = files.join(self.path, name), _RECORD.fullmatch(name) or _WEIGHTS.fullmatch(name)
            if _LEFTOVER.fullmatch(name) or (match and int(match.group(1)) not in whole):
                files.remove(path)
            elif match and int(match.group(1)) > step:
                files.rename(path, f"{path}.damaged")
        best = self.best()
        if best is not None and best.step > step:
            self.forget_best()

    def forget_best(self) -> None:
        files.remove(self._best_path)

    def best(self) -> Best | None:
        return text_files.read_json_if_there(self._best_path, FORMAT_VERSION, Best)

    def set_best(self, best: Best) -> None:
        text_files.write_json(self._best_path, FORMAT_VERSION, best)

    def offer_best(self, step: int, score: float, metric: str = Best.metric, lower_is_better: bool = False) -> None:
        best = self.best()
        if best is None or best.metric != metric or (score <= best.score if lower_is_better else score >= best.score):
            self.set_best(Best(step, score, metric))
