"""data.json: what a model folder was trained and scored on, and what follows when the data is no longer that."""

import dataclasses
import shlex
import sys

import numpy as np
import safetensors.numpy

from resnet.catalog import class_names
from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.config.schema import Scope
from resnet.common.storage import files, text_files
from resnet.datasets.discovery import DataSet
from resnet.settings import model_folder
from resnet.settings.params import SCHEMA
from resnet.settings.resolution import Settings

FORMAT_VERSION = 1
FILE_NAME, _TRAINED_ON = "data.json", "trained_on.safetensors"


@dataclasses.dataclass(frozen=True)
class SplitRecord:
    """`trained_on` counts the images of a held-out split that the weights have seen."""

    identity: str
    count: int
    trained_on: int = 0


@dataclasses.dataclass(frozen=True)
class Record:
    """Evaluations after the step `scores_after` were all of `scored`, and so can be compared."""

    class_names: tuple[str, ...]
    splits: dict[str, SplitRecord]
    scored: str = ""
    scores_after: int = -1


def _read(folder: str) -> Record | None:
    return text_files.read_json_if_there(files.join(folder, FILE_NAME), FORMAT_VERSION, Record)


def _trained_on(folder: str) -> np.ndarray:
    path = files.join(folder, _TRAINED_ON)
    try:
        return (
            safetensors.numpy.load(files.read_bytes(path))["digests"] if files.exists(path) else np.empty(0, np.uint64)
        )
    except safetensors.SafetensorError:
        raise UserError(
            f"{path} is damaged. Restore it, or delete it to go on without knowing what was seen."
        ) from None


def seen_by(folder: str, data: DataSet, split: str) -> int:
    """How many of a split's images a model folder was trained on."""
    return int(np.isin(data.digests(split), _trained_on(folder)).sum())


def _differ(first: str, second: str) -> bool:
    """Identities of different kinds, as of images and of shards, tell nothing."""
    return first != second and first.partition(":")[0] == second.partition(":")[0]


def command_for_a_new_run(settings: Settings) -> str:
    """It keeps the folder's recipe, and what this command changes in it."""
    params, folder = settings.params, settings.params.model_dir
    new = next(path for number in range(2, 10**6) if not files.exists(path := f"{folder}-{number}"))
    values = {"config_file": files.join(folder, model_folder.FILE_NAME), "data_dir": params.data_dir, "model_dir": new}
    values |= {name: "null" for name in ("class_names", "num_label_classes") if name in settings.given}
    changed = {text.partition(":")[0] for text in settings.changes}
    own = {n: v for n, v in settings.given.items() if n in changed or SCHEMA.fields[n].group.scope is Scope.COMMAND}
    for name, value in own.items() if params.trains else ():
        values.setdefault(name, ",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return shlex.join([*program, *(f"--{name}={value}" for name, value in values.items())])


class Provenance:
    """Of the weights that a command starts from: the model folder's, or else those of another folder."""

    def __init__(self, settings: Settings, data: DataSet, has_checkpoint: bool) -> None:
        self._settings, self._params, self._data, self._is_own = settings, settings.params, data, has_checkpoint
        start = files.absolute(self._params.resnet_checkpoint) if self._params.resnet_checkpoint else ""
        start = files.dirname(start) if files.basename(start).startswith("model.ckpt-") else start
        self._folder = self._params.model_dir if has_checkpoint else start if start and files.is_dir(start) else ""
        is_ours = self._folder and files.exists(files.join(self._folder, model_folder.FILE_NAME))
        self._record = _read(self._folder) if is_ours else None

    def changes(self, *splits: str) -> str:
        """Describes those of the splits that are not what the model folder recorded."""
        known = self._record.splits if self._record and self._is_own else {}
        found = [
            f"{name} had {before.count:,} images, and has {now.count:,}"
            if before.count != now.count
            else f"{name} has other images or labels"
            for name in splits
            if (before := known.get(name)) and (now := self._data.splits.get(name))
            if _differ(before.identity, now.identity)
        ]
        return "; ".join(found)

    def is_own(self, split: str) -> bool:
        """Whether the split is the one that the model folder was trained beside, wherever it lies now."""
        before, now = (
            self._record.splits.get(split) if self._record and self._is_own else None,
            self._data.splits[split],
        )
        if before and before.identity and before.identity.partition(":")[0] == now.identity.partition(":")[0]:
            return before.identity == now.identity
        saved = model_folder.read(self._params.model_dir) if self._is_own else None
        return saved is None or saved.in_force.get("data_dir") == self._params.data_dir

    def refuse_moved_classes(self) -> None:
        """Classes that are matched by their place must be the ones that were matched so before."""
        names, before = self._data.class_names, self._record.class_names if self._record and self._is_own else ()
        if (
            names
            and before
            and names != before
            and class_names.ids_by_name(self._params.class_names).keys().isdisjoint(names)
        ):
            raise UserError(
                f"The model's classes stand for {some(before)}, in that order, but the data now has {some(names)}. "
                f"Restore the names, or train anew with the same recipe:\n  {command_for_a_new_run(self._settings)}"
            )

    def seen(self, split: str) -> int:
        """How many of a held-out split's images the weights were trained on."""
        if self._record is None or split not in self._data.splits:
            return 0
        known = {one.identity: one for name, one in self._record.splits.items() if name != "train"}
        if (identity := self._data.splits[split].identity) in known:
            return known[identity].trained_on
        return seen_by(self._folder, self._data, split)

    def warn_of_seen_images(self, split: str) -> None:
        if count := self.seen(split):
            console.warning(
                f"The weights of {self._folder} were trained on {count:,} of these {self._data.splits[split].count:,} "
                f"{split} images, so the {split} score is too high. Renaming or moving files changes our split."
            )

    @property
    def _scored(self) -> str:
        params = self._params
        split = self._data.splits.get(params.eval_split)
        return f"{split.identity}/{min(params.num_eval_images, split.count)}" if split else ""

    @property
    def scores_other_data(self) -> bool:
        """Whether the folder's evaluations so far were of other images or labels than this command's."""
        return self._record is not None and self._is_own and _differ(self._record.scored, self._scored)

    @property
    def scores_after(self) -> int:
        return self._record.scores_after if self._record and self._is_own else -1

    def write(self, scores_after: int) -> None:
        """Before the first step. For data that is as it was, it reads and writes nothing that grows with it."""
        data, folder = self._data, self._params.model_dir
        splits = {
            name: SplitRecord(split.identity, split.count, 0 if name == "train" else self.seen(name))
            for name, split in data.splits.items()
        }
        if not (self._record and self._is_own) or self._record.splits["train"] != splits["train"]:
            digests = np.union1d(
                data.digests("train"), _trained_on(self._folder) if self._record else np.empty(0, np.uint64)
            )
            with files.replacing(files.join(folder, _TRAINED_ON)) as file:
                file.write(safetensors.numpy.save({"digests": digests}))
        record = Record(data.class_names, splits, self._scored, scores_after)
        text_files.write_json(files.join(folder, FILE_NAME), FORMAT_VERSION, record)
        self._record, self._folder, self._is_own = record, folder, True
