"""What a model folder tells before its weights are loaded, and which of its settings pass to other data."""

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.settings import model_folder
from resnet.settings.draft import Facts
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Given
from resnet.settings.traits import Trait


def _facts_without_a_checkpoint(given: Given) -> Facts:
    model_dir = given.model_dir
    if model_folder.holds_tf1_checkpoint(model_dir):
        raise UserError(
            f"{model_dir} holds a TF1 checkpoint. Give it as --resnet_checkpoint, with another --model_dir."
        )
    if not (given.trains or given.resnet_checkpoint):
        raise UserError(f"{model_dir} has no checkpoint to {given.mode}. Train first, or give --resnet_checkpoint.")
    saved = model_folder.read(model_dir)
    # A run that never reached a checkpoint binds nothing, unless the command relies on it to name the data.
    return Facts(saved if given.trains and not given.names_data else None)


def folder_facts(given: Given) -> Facts:
    """Returns the model folder's settings, and which checkpoints it has. A following eval waits here for the first."""
    model_dir = given.model_dir
    if not model_dir or not given.mode_spec.opens_model_folder:
        return Facts()
    folds = 0 if given.trains else model_folder.folds_in(model_folder.read(model_dir))
    folder = CheckpointFolder(model_dir)
    if given.follows_training and not (folds or given.resnet_checkpoint):
        folder.wait_for_step_after(-1, given.eval_timeout or 0)
    if not (folds or folder.steps()):
        return _facts_without_a_checkpoint(given)
    saved = model_folder.read(model_dir)
    if saved is None:
        raise UserError(f"{model_dir} has checkpoints but no {model_folder.FILE_NAME}. Copy the whole folder.")
    has_best = model_folder.has_best_checkpoint(model_dir, saved)
    return Facts(saved, has_checkpoint=True, has_best=has_best)


def _is_missing(label_file: str, data_dir: str) -> bool:
    """Returns whether the file is neither in the data nor where its path says."""
    is_absolute = files.absolute(label_file) == label_file
    return not files.exists(label_file if is_absolute else files.join(data_dir, label_file))


def for_this_data(saved: Saved, given: Given) -> Saved:
    """Returns a trained model's settings without the files that belong to its own data, if it is used on other data."""
    stored = saved.in_force
    if given.learns_classes or not given.names_data or given.data_dir == stored.get("data_dir"):
        return saved
    dropped = [name for name in SCHEMA.having(Trait.FOR_ONE_DATA_SET) if stored.get(name)]
    for name in SCHEMA.having(Trait.LABEL_FILE):
        if stored.get(name) and _is_missing(stored[name], given.data_dir):
            dropped.append(name)
    for name in dropped:
        if name not in given.values and not given.has_input_fn:
            console.notice(
                f"The model was trained with --{name}, which is not applied to {given.data_dir}. "
                f"If that is the same data, pass --{name} again."
            )
    return saved.without(*dropped)
