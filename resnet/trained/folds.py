"""The checkpoints of a model folder's folds, as those of one model."""

from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import AVERAGE, Checkpoint, CheckpointFolder
from resnet.settings import model_folder


def checkpoint_folders(model_dir: str, count: int) -> list[CheckpointFolder]:
    return list(map(CheckpointFolder, model_folder.fold_folders(model_dir, count)))


def merged(model_dir: str, count: int, name: str) -> tuple[Checkpoint, frozenset[str]]:
    """The folds' checkpoints as their ensemble's, at the highest of their steps; and the variables that differ."""
    from resnet.models import ensemble  # It imports TensorFlow.

    arrays, differing, steps = {}, set(), []
    for member, one in enumerate(checkpoint_folders(model_dir, count)):
        newest = one.load_newest()
        if newest is None or not newest.final:
            raise UserError(f"Fold {member + 1} of {count} in {model_dir} has not ended. Repeat the training command.")
        chosen = newest if name == "latest" else one.load_named(name)
        assert chosen is not None
        steps.append(chosen.step)
        for key, array in ((k, a) for k, a in chosen.arrays.items() if not k.startswith("optimizer/")):
            own = key.removeprefix(AVERAGE)
            arrays[key.removesuffix(own) + ensemble.prefix(member) + own] = array
            differing |= set() if key in arrays and (arrays[key] == array).all() else {own}
    return Checkpoint(max(steps), arrays, {"examples_seen": 0}, final=True), frozenset(differing)
