"""Writes predict's heat maps, a batch at a time."""

import os
import re

from resnet.common.storage import files
from resnet.images import heat
from resnet.inference.answers import Runner
from resnet.pipeline.predict_input import Item
from resnet.settings.params import Params

_FOLDER, _OURS, _AT_ONCE = "heat_maps", re.compile(r"\d{6,}-[\w-]*\.heat\.jpg"), 16


class HeatMaps:
    """Each is named by its row, since images in different folders may share a name."""

    def __init__(self, runner: Runner, params: Params) -> None:
        self._runner, self._model_dir, self._count = runner, params.model_dir, 0
        self._waiting: list[tuple[str, Item, int]] = []
        files.make_dirs(folder := files.join(params.model_dir, _FOLDER))
        for name in filter(_OURS.fullmatch, files.list_dir(folder)):  # Of an earlier predictions.csv.
            files.remove(files.join(folder, name))

    def add(self, item: Item, class_id: int) -> str:
        """Returns its path within the model folder."""
        self._count += 1
        stem = re.sub(r"[^\w-]", "_", os.path.splitext(files.basename(item.name))[0])[:48]
        self._waiting.append((name := f"{_FOLDER}/{self._count:06d}-{stem}.heat.jpg", item, class_id))
        if len(self._waiting) == _AT_ONCE:
            self.flush()
        return name

    def flush(self) -> None:
        if self._waiting:
            (names, items, classes), self._waiting = zip(*self._waiting, strict=True), []
            pictures = self._runner.heat_maps([heat.canvas(item.read()) for item in items], classes)
            for name, picture in zip(names, pictures, strict=True):
                with files.replacing(files.join(self._model_dir, name)) as file:
                    picture.save(file, "JPEG", quality=90)
