"""The one place that opens a `TrainedModel`. It only reads: `evaluation.fitting` fits what is missing."""

import dataclasses

from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.storage import checkpoints, files
from resnet.settings import model_folder
from resnet.settings.params import SCHEMA, Params
from resnet.tasks import thresholds
from resnet.tasks.task import Task
from resnet.trained import confidence_store
from resnet.trained import origin as origins
from resnet.trained.model import Member, TrainedModel
from resnet.trained.origin import Origin


def _members(origin: Origin) -> tuple[Member, ...]:
    if origin.pretrained:
        return (Member(origin.pretrained.folder, 0, origin.pretrained.arrays),)
    return tuple(Member(folder, found.step, found.arrays) for folder, found in origin.checkpoints.items())


def _stored_task(origin: Origin, params: Params) -> Task:
    task = params.task
    if not task.has_thresholds:
        return task
    if origin.pretrained:
        return task.with_thresholds(origin.pretrained.task.thresholds)
    return task.with_thresholds(thresholds.read(params.model_dir, origin.step))


def fit_key(model: TrainedModel, member: Member) -> str:
    """Returns the name under which a member's fit is stored."""
    return confidence_store.key(checkpoints.model_weights(member.arrays, model.uses_averages), model.params)


def _with_stored_fit(model: TrainedModel, member: Member) -> Member:
    """The fit of pretrained weights may be in the command's model folder, or in the one that trained them."""
    key = fit_key(model, member)
    fit = confidence_store.read(model.params.model_dir, key) or confidence_store.read(member.folder, key)
    return dataclasses.replace(member, fit=fit)


def uncalibrated(origin: Origin, params: Params, uses_averages: bool) -> TrainedModel:
    """Returns the model as it was trained, without a temperature or an out-of-distribution detector."""
    if origin.export:
        return TrainedModel(params, (), params.task, export=origin.export)
    task = _stored_task(origin, params)
    return TrainedModel(params, _members(origin), task, uses_averages, pretrained=origin.pretrained)


def open_model(origin: Origin, params: Params, given: Values, uses_averages: bool) -> TrainedModel:
    """Returns the model with the stored fits that the options in force ask for. Some may be missing."""
    model = uncalibrated(origin, params, uses_averages)
    if model.export or params.follows_training:
        return model
    options = confidence_store.options_in_force(model.members[0].folder or params.model_dir, given)
    if not options:
        return model
    members = tuple(_with_stored_fit(model, member) for member in model.members)
    return dataclasses.replace(model, members=members, options=options)


def from_folder(model_dir: str, setting: str) -> TrainedModel:
    """Returns another folder's model, uncalibrated and with its own settings. `setting` is the one that names it."""
    saved = model_folder.read(model_dir) if files.is_dir(model_dir) else None
    if saved is None:
        raise UserError(f"{setting} {model_dir} is not a model folder: it has no {model_folder.FILE_NAME}.")
    params = SCHEMA.build(SCHEMA.within(saved.in_force, *model_folder.LASTING) | {"model_dir": model_dir})
    takes_best = params.early_stopping_patience and model_folder.has_best_checkpoint(model_dir, saved)
    origin = origins.in_model_folder(model_dir, "best" if takes_best else "latest")
    return uncalibrated(origin, params, uses_averages=True)
