"""What follows when a run is resumed on other data, or with other settings, than its checkpoints had."""

from resnet.common.base import console
from resnet.common.base.errors import UserError, short_list
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.run.best_checkpoint import BestCheckpoint
from resnet.settings.commands import Caller
from resnet.settings.notices import Change
from resnet.settings.params import SCHEMA
from resnet.settings.resolution import Settings
from resnet.settings.traits import Trait
from resnet.startup.provenance import Provenance, command_for_a_new_run


def _compression_changes(settings: Settings) -> list[Change]:
    return [change for change in settings.changes if change.name in SCHEMA.having(Trait.COMPRESSION)]


def refuse_if_too_late(settings: Settings, provenance: Provenance, step: int, caller: Caller) -> None:
    """A run that has ended cannot heed new training data or new compression, and must not export as if it had."""
    params = settings.params
    if step < params.train_steps:
        return
    data_change = provenance.changes("train")
    compression = _compression_changes(settings)
    if data_change:
        cause = f"The data has changed since {params.model_dir} was trained ({data_change})"
    elif compression:
        cause = f"The weights were trained with other compression settings ({short_list(compression)})"
    else:
        return
    raise UserError(
        f"{cause}, and the run has ended, at step {step:,}. Nothing was trained or exported. To go on from these "
        "weights, raise --train_epochs or --train_steps. To train again with the same recipe, run:\n"
        f"  {command_for_a_new_run(settings, caller)}"
    )


def discount_earlier_scores(settings: Settings, provenance: Provenance, best: BestCheckpoint, step: int) -> None:
    """Earlier scores stop counting when they are of other images, or of weights that were compressed otherwise."""
    params = settings.params
    data_changes = provenance.changes("train", "validation", "test")
    if data_changes:
        console.warning(f"The data has changed since step {step:,} of {params.model_dir}: {data_changes}.")
    are_incomparable = provenance.scores_other_data or bool(_compression_changes(settings))
    if step >= params.train_steps or not (are_incomparable or provenance.changes("train")):
        return
    if are_incomparable or best.has_stopped_improving():
        best.scores_after = step
    if best.scores_after == step and CheckpointFolder(params.model_dir).best():
        console.notice(f"Scores up to step {step:,} no longer count for the best checkpoint or for stopping early.")


def announce(settings: Settings, will_train: bool) -> None:
    if settings.changes:
        fate = "apply from here on" if will_train else "have no effect on its weights, and are not saved"
        lines = [f"These settings differ from the folder's, and {fate}:", *map(str, settings.changes)]
        console.notice("\n  ".join(lines))
