"""Compares a command's data with what its weights were trained and scored on."""

import numpy as np

from resnet.catalog import class_names
from resnet.common.base import console
from resnet.common.base.errors import UserError, short_list
from resnet.common.config.schema import Scope, Values
from resnet.common.storage import files
from resnet.datasets import hold_outs
from resnet.datasets.data_set import DataSet
from resnet.settings import commands, model_folder
from resnet.settings.commands import Caller
from resnet.settings.params import SCHEMA
from resnet.settings.resolution import Settings
from resnet.trained import data_record
from resnet.trained.data_record import DataRecord, SplitRecord
from resnet.trained.origin import Origin


def _are_comparable(first: str, second: str) -> bool:
    """An identity is KIND:HASH. Those of different kinds, as of images and of shards, tell nothing."""
    return first.partition(":")[0] == second.partition(":")[0]


def _differ(first: str, second: str) -> bool:
    return first != second and _are_comparable(first, second)


def command_for_a_new_run(settings: Settings, caller: Caller, **changes: object) -> str:
    """Returns a command that trains anew with the folder's recipe, as this command and `changes` alter it."""
    params = settings.params
    values: Values = {"config_file": files.join(params.model_dir, model_folder.FILE_NAME)}
    if params.data_dir:
        values["data_dir"] = params.data_dir
    for name in ("class_names", "num_label_classes"):
        if name in settings.given:
            values[name] = None
    if params.trains:
        changed = {change.name for change in settings.changes}
        for name, value in settings.given.items():
            if name in changed or SCHEMA.fields[name].group.scope is Scope.COMMAND:
                values.setdefault(name, value)
    values = {name: value for name, value in (values | changes).items() if name != "model_dir"}
    return caller.command(commands.unused_folder_beside(params.model_dir), values)


class Provenance:
    """Of the weights that a command starts from: its model folder's own, or those that another folder trained."""

    def __init__(self, settings: Settings, data: DataSet, origin: Origin) -> None:
        self._settings = settings
        self._params = settings.params
        self._data = data
        self._folders = origin.folders
        self._records = [record for record in map(data_record.read, self._folders) if record]
        self._has_own_weights = bool(origin.checkpoints)

    @property
    def _own_record(self) -> DataRecord | None:
        """None for pretrained weights, whose folder's splits say nothing about this one's."""
        return self._records[0] if self._records and self._has_own_weights else None

    def _recorded_split(self, name: str) -> SplitRecord | None:
        return self._own_record.splits.get(name) if self._own_record else None

    def changes(self, *split_names: str) -> str:
        """Returns a description of those splits that are not what the model folder recorded, or an empty text."""
        descriptions = []
        for name in split_names:
            before = self._recorded_split(name)
            now = self._data.splits.get(name)
            if before is None or now is None or not _differ(before.identity, now.identity):
                continue
            if before.count == now.count:
                descriptions.append(f"{name} has other images or labels")
            else:
                descriptions.append(f"{name} had {before.count:,} images, and has {now.count:,}")
        return "; ".join(descriptions)

    def _has_saved_data_dir(self) -> bool:
        saved = model_folder.read(self._params.model_dir) if self._has_own_weights else None
        return saved is None or saved.in_force.get("data_dir", "") == self._params.data_dir

    def is_own(self, split: str) -> bool:
        """Returns whether the split is the one that the model folder was trained beside, wherever it lies now."""
        before = self._recorded_split(split)
        now = self._data.splits[split]
        if split == hold_outs.ALL:
            return False
        if before and before.identity and _are_comparable(before.identity, now.identity):
            return before.identity == now.identity
        return self._has_saved_data_dir()

    @property
    def validates_the_model(self) -> bool:
        """Whether what is fitted on this validation split belongs to the model. Scoring other data must not change it.

        That is so for the model's own split, also after it was edited in place, and for a model that had none.
        """
        if "validation" not in self._data.splits:
            return False
        if self._own_record and "validation" not in self._own_record.splits:
            return True
        is_in_same_place = bool(self._params.data_dir) and self._has_saved_data_dir()
        return is_in_same_place or self.is_own("validation")

    def refuse_moved_classes(self, caller: Caller) -> None:
        """Classes that are matched by their place must be the ones that were matched so before."""
        names = self._data.class_names
        before = self._own_record.class_names if self._own_record else ()
        if not (names and before and self._params.task.has_classes) or names == before:
            return
        is_matched_by_place = not class_names.matching_ids(names, self._params.class_names)
        if is_matched_by_place:
            raise UserError(
                f"The model's classes stand for {short_list(before)}, in that order, but the data now has "
                f"{short_list(names)}. Restore the names, or train anew with the same recipe:\n"
                f"  {command_for_a_new_run(self._settings, caller)}"
            )

    def warn_of_untrained_classes(self) -> None:
        """Names the model's classes that no training image has, where the split's labels are known."""
        train = self._data.split("train")
        if not (train.labels and self._params.task.has_classes):
            return
        trained = {class_id for label in train.labels for class_id in train.classes_of(label) or ()}
        names = self._params.class_names
        is_spare = [index >= self._data.num_classes and name == str(index) for index, name in enumerate(names)]
        is_spare[0] |= class_names.has_background(names)
        untrained = [name for index, name in enumerate(names) if index not in trained and not is_spare[index]]
        if untrained:
            unknown = ", and reject_unknown will call their images unknown" if self._has_own_weights else ""
            console.warning(
                f"No training image has the classes {short_list(untrained)}. The model learns never to answer "
                f"them{unknown}. Add images of them to {self._data.location}."
            )

    def seen(self, split: str) -> int:
        """Returns how many of a held-out split's images the weights were trained on."""
        if not self._records or split not in self._data.splits:
            return 0
        recorded = [record.held_out_split(self._data.splits[split].identity) for record in self._records]
        if (
            all(recorded) and split not in self._data.stream_digests
        ):  # This spares reading the digests, whose number grows with the data.
            return max(held_out.trained_on for held_out in recorded if held_out)
        return int(np.isin(self._data.digests(split), data_record.read_digests(self._folders)).sum())

    def warn_of_seen_images(self, split: str) -> None:
        count = self.seen(split)
        if count:
            folder = self._params.model_dir if self._has_own_weights else self._folders[0]
            is_split_by_us = self._data.is_image_folder and split != hold_outs.ALL
            cause = " Renaming or moving files changes our split." if is_split_by_us else ""
            name = "" if split == hold_outs.ALL else f"{split} "
            console.warning(
                f"The weights of {folder} were trained on {count:,} of these {self._data.splits[split].count:,} "
                f"{name}images, so the {name}score is too high.{cause}"
            )

    @property
    def _scored_identity(self) -> str:
        split = self._data.splits.get(self._params.eval_split)
        return f"{split.identity}/{min(self._params.num_eval_images, split.count)}" if split else ""

    @property
    def scores_other_data(self) -> bool:
        """Whether the folder's evaluations so far were of other images or labels than this command's."""
        return self._own_record is not None and _differ(self._own_record.scored, self._scored_identity)

    @property
    def scores_after(self) -> int:
        """The step after which the folder's evaluations can be compared."""
        return self._own_record.scores_after if self._own_record else -1

    def write(self, scores_after: int) -> None:
        """Records the data, before the first step. For unchanged data, it reads and writes nothing large."""
        model_dir = self._params.model_dir
        splits = {}
        for name, split in self._data.splits.items():
            trained_on = 0 if name == "train" else self.seen(name)
            splits[name] = SplitRecord(split.identity, split.count, trained_on)
        if self._recorded_split("train") != splits["train"] or self._data.stream_digests:
            earlier = data_record.read_digests(self._folders)
            data_record.write_digests(model_dir, np.union1d(self._data.digests("train"), earlier))
        record = DataRecord(self._data.class_names, splits, self._scored_identity, scores_after)
        data_record.write(model_dir, record)
        self._folders = [model_dir]
        self._records = [record]
        self._has_own_weights = True
