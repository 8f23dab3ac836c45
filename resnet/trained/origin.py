"""Finds a command's weights: in its model folder, in that folder's folds, in pretrained weights or in an export."""

import dataclasses

import numpy as np

from resnet.catalog import class_names
from resnet.catalog.head import LOGITS_VARIABLES, is_head_variable
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import Checkpoint, CheckpointFolder
from resnet.inference import runners
from resnet.inference.exports import Export
from resnet.settings import model_folder
from resnet.settings.draft import Draft
from resnet.settings.params import Params
from resnet.trained import data_record
from resnet.weights import sources


@dataclasses.dataclass(frozen=True)
class Origin:
    """Weights as they were found: `checkpoints` by their folder, else `pretrained`, or an `export`; or none, to train.

    Training starts from an origin. Everything else takes the `TrainedModel` that is opened from it.
    """

    checkpoints: dict[str, Checkpoint] = dataclasses.field(default_factory=dict)
    pretrained: PretrainedWeights | None = None
    export: Export | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one that training resumes."""
        return next(iter(self.checkpoints.values()), None)

    @property
    def step(self) -> int:
        return max((checkpoint.step for checkpoint in self.checkpoints.values()), default=0)

    @property
    def folders(self) -> list[str]:
        """The model folders that trained these weights."""
        if self.pretrained and self.pretrained.folder:
            return [self.pretrained.folder]
        return list(self.checkpoints)

    def trained_on(self) -> np.ndarray | None:
        """Returns the digests of the training images, of which an export has a sample. None if they were not kept."""
        if self.export:
            sample = runners.describe(self.export).training_sample
            return None if sample is None else np.array(sample, np.uint64)
        if not all(map(data_record.read, self.folders)):
            return None
        return data_record.read_digests(self.folders)


def keeps_head(weights: PretrainedWeights, params: Params) -> bool:
    """Returns whether the pretrained head is for these classes. The same count of other classes is not enough."""
    names = params.class_names
    if weights.num_classes != len(names) or weights.head != params.head:
        return False
    unnamed = class_names.numbered(len(names))
    return not params.learns_classes or weights.class_names in ((), names, unnamed) or names == unnamed


def starts_anew(weights: PretrainedWeights, params: Params, variable: str) -> bool:
    """Returns whether a variable keeps its random value, and does not take the pretrained one."""
    if keeps_head(weights, params):
        return False
    # A flattened map has another length at another size.
    has_same_size = params.head_pooling != "flatten" or weights.preprocessing.get("image_size") == params.image_size
    if weights.head == params.head and has_same_size:
        return variable in LOGITS_VARIABLES
    return is_head_variable(variable)


def _load(folder: str, choice: str) -> Checkpoint:
    checkpoint = CheckpointFolder(folder).load_named(choice)
    if checkpoint is None:
        raise UserError(f"{folder} has no checkpoint. Train it first.")
    return checkpoint


def in_model_folder(model_dir: str, choice: str) -> Origin:
    """Returns the checkpoint that `choice` names: latest, best or a step. In a folder of folds, that of each."""
    count = model_folder.folds_in(model_folder.read(model_dir))
    if not count:
        return Origin({model_dir: _load(model_dir, choice)})
    checkpoints = {}
    for number, folder in enumerate(model_folder.fold_folders(model_dir, count), 1):
        newest = CheckpointFolder(folder).load_newest()
        if newest is None or not newest.final:
            raise UserError(f"Fold {number} of {count} in {model_dir} has not ended. Repeat the training command.")
        checkpoints[folder] = newest if choice == "latest" else _load(folder, choice)
    return Origin(checkpoints)


def find(draft: Draft) -> Origin:
    """Returns the model folder's weights, else those that resnet_checkpoint names, else none."""
    choice = "latest" if draft.trains else draft.checkpoint
    if draft.facts.has_checkpoint:
        return in_model_folder(draft.model_dir, choice)
    if not draft.resnet_checkpoint:
        return Origin()
    weights = sources.load(draft.resnet_checkpoint, choice, draft.given)
    if not draft.learns_classes:
        if draft.given.get("num_label_classes", weights.num_classes) != weights.num_classes:
            raise UserError(f"{weights.source} has {weights.num_classes} classes. Train it to get another number.")
        if not weights.num_classes:
            raise UserError(f"{weights.source} has no classifier head, so it can only be trained from.")
    return Origin(pretrained=weights)
