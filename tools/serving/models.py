"""The version being served, and the watch for a newer one."""

import dataclasses
import threading

from PIL import Image

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.inference import exports, runners
from resnet.inference.answers import Answer
from resnet.inference.exports import Export
from resnet.inference.runners import ExportRunner


@dataclasses.dataclass(frozen=True)
class Version:
    number: str
    runner: ExportRunner
    embedding_size: int


def _loaded(number: str, export: Export) -> Version:
    """Warmed up, so that the first request is no slower than the others."""
    runner = runners.load(export)
    [answer] = runner.run([runner.prepare(Image.new("RGB", (32, 32)))], embeddings=True)
    if not isinstance(answer, Answer) or answer.embedding is None:
        raise UserError(f"{export.path} does not answer: {answer}")
    return Version(number if number.isdecimal() else "1", runner, len(answer.embedding))


class Models:
    """A request keeps the `current` that it found, so a new version drops none."""

    def __init__(self, path: str, wanted: str | None) -> None:
        self._path, self._wanted = path, wanted
        self.failures: dict[str, str] = {}
        self._tried: dict[str, object] = {}
        if files.is_dir(path):
            first = self._newer_than(-1)
        else:
            export = exports.find(path)
            first = _loaded(files.basename(export.folder), export) if export else None
        if first is None:
            raise UserError(f"{path} holds no export that can be served. Make one with --mode=export.")
        self.current: Version = first

    def _newer_than(self, served: int) -> Version | None:
        for number, found in exports.newest_first(self._path):
            if (int(number) if number.isdecimal() else 1) <= served:
                break
            export = found.get(self._wanted or next(iter(found)))
            # A version that someone is still copying in is tried again once its files have changed.
            state = [*map(files.size_if_there, export.parts()), *files.list_dir(export.folder)] if export else None
            if number in self._tried and self._tried[number] == state:
                continue
            self._tried[number] = state
            try:
                if export is None:
                    raise UserError(f"it has no {self._wanted}, only {', '.join(found)}")
                version = _loaded(number, export)
            except UserError as error:
                self.failures[number] = str(error)
                console.warning(f"Version {number} is not served: {error}")
            else:
                self.failures.pop(number, None)
                return version
        return None

    def watch(self, seconds: float, stop: threading.Event) -> None:
        while not stop.wait(seconds):
            try:
                if version := self._newer_than(int(self.current.number)):
                    self.current = version
                    console.info(f"Now serving version {version.number}.")
            except Exception as error:  # The storage may fail for a while; the version in memory still answers.
                console.warning(f"Cannot look for a new version: {error}")
