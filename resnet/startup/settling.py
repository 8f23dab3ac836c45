"""Gathers the facts that the settings follow from, the weights first and then the data, and resolves the settings."""

import dataclasses

from resnet.catalog import backbones, class_names
from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.devices.facts import Devices
from resnet.common.storage import files
from resnet.datasets import discovery, streams, unlabeled
from resnet.datasets.data_set import DataSet
from resnet.inference.exports import Export
from resnet.models import keras_backbone
from resnet.settings import checks, precedence, resolution
from resnet.settings.draft import Draft, Facts
from resnet.settings.params import Given
from resnet.settings.resolution import Settings
from resnet.startup import provenance
from resnet.startup.job import Job
from resnet.trained import origin as origins
from resnet.trained.origin import Origin


def find_data(draft: Draft, job: Job, origin: Origin) -> DataSet:
    """Returns the data of the job's input_fns, or else that of data_dir."""
    data = streams.discover(job.input_fns, draft) if job.input_fns else discovery.discover(draft, origin.trained_on)
    if draft.trains and draft.teacher and draft.unlabeled_dir:
        return unlabeled.added_to(data, draft)
    return data


def _with_weights(facts: Facts, origin: Origin) -> Facts:
    return dataclasses.replace(
        facts,
        step=origin.step,
        examples_seen=origin.checkpoint.state["examples_seen"] if origin.checkpoint else 0,
        weights=origin.pretrained,
        demo_recipe=precedence.given_values([precedence.recipe_path("demo")], [], {}),
    )


def _activations_if_registered(draft: Draft) -> int:
    """A backbone that a script registers must be built to tell how much memory it needs."""
    if not backbones.is_registered(draft.backbone):
        return 0
    return keras_backbone.activations(keras_backbone.stock_model(draft.backbone, draft.largest_size))


def _resolved_for_job(given: Given, facts: Facts, job: Job) -> Settings:
    """A call that stops short of a given length, or of a run that has begun, keeps that schedule. Else it sets one."""
    settings = resolution.resolve(given, facts)
    last_step = job.last_step(facts.step)
    has_length = settings.given.keys() & {"train_steps", "train_epochs"} or facts.has_checkpoint
    if not last_step or (has_length and last_step <= settings.params.train_steps):
        return settings
    return resolution.resolve(given.updated(train_steps=last_step, train_epochs=None), facts)


def _matched_to_model(data: DataSet, settings: Settings, facts: Facts, devices: Devices, job: Job) -> DataSet:
    """Returns the data with the model's class for each label. It refuses data that the command cannot use."""
    params = settings.params
    is_local = data.unlabeled or not all(files.is_remote(shard.path) for shard in data.shards)
    if devices.is_remote_tpu and params.mode_spec.always_reads_data and is_local:
        raise UserError("A remote TPU needs TFRecords. Convert the images with tools/datasets/imagenet_to_gcs.py.")
    try:
        data = data.for_model(settings)
    except class_names.OtherClassesError as error:
        is_own_data = facts.saved is not None and facts.saved.in_force.get("data_dir") == params.data_dir
        if not (facts.has_checkpoint and (params.learns_classes or is_own_data)):
            raise
        command = provenance.command_for_a_new_run(settings, job.caller)
        raise UserError(f"{error} To learn the data's classes with the same recipe, run:\n  {command}") from None
    if params.learns_classes:
        data.split("train")
    may_lack_held_out = facts.is_search and "eval_split" not in settings.given  # It has out-of-fold scores.
    if params.evaluates and not may_lack_held_out:
        data.split(params.eval_split)
    return data


def settle(
    given: Given, facts: Facts, devices: Devices, export: Export | None = None, job: Job | None = None
) -> tuple[Settings, DataSet | None, Origin]:
    """Returns the settings, the data if the command reads any, and the weights. `facts` are the model folder's."""
    job = job or Job()
    origin = Origin(export=export) if export else origins.find(resolution.make_draft(given, facts))
    facts = _with_weights(facts, origin)
    draft = resolution.make_draft(given, facts)
    checks.refuse_conflicts(draft, draft.given)
    with runtime.on_this_cpu():
        data = find_data(draft, job, origin) if draft.needs_data and not job.brings_images else None
        activations = _activations_if_registered(draft)
    facts = dataclasses.replace(facts, data=data.facts if data else None, devices=devices, own_activations=activations)
    settings = _resolved_for_job(given, facts, job)
    reads_labels = draft.mode_spec.always_reads_data or draft.mode_spec.predicts  # Any images can calibrate int8.
    if data and reads_labels:
        data = _matched_to_model(data, settings, facts, devices, job)
    return settings, data, origin
