"""Gathers the facts that the settings follow from: the weights first, then the data."""

import dataclasses

from resnet.catalog import backbones, class_names
from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.devices.facts import Devices
from resnet.common.storage import files
from resnet.datasets import discovery, streams, unlabeled
from resnet.datasets.discovery import DataSet
from resnet.inference.exports import Export
from resnet.models import keras_backbone
from resnet.settings import checks, precedence
from resnet.settings.draft import Facts
from resnet.settings.params import FROM_PYTHON
from resnet.settings.resolution import Settings, resolve
from resnet.startup import provenance
from resnet.startup.job import Job
from resnet.trained import origin as origins
from resnet.trained.origin import Origin


def data_of(settings: Settings, job: Job) -> DataSet:
    if job.input_fns:
        return streams.discover(job.input_fns, settings)
    if settings.params.data_dir == FROM_PYTHON:
        raise UserError(f"{settings.params.model_dir} was trained from an input_fn. Give one again, or a data_dir.")
    return discovery.discover(settings)


def _checked(data: DataSet, settings: Settings, devices: Devices, is_trained: bool) -> DataSet:
    params = settings.params
    is_local = data.unlabeled or not all(files.is_remote(shard.path) for shard in data.shards)
    if devices.is_remote_tpu and params.mode != "predict" and is_local:
        raise UserError("A remote TPU needs TFRecords. Convert the images with tools/datasets/imagenet_to_gcs.py.")
    try:
        data = data.for_model(settings)
    except class_names.OtherClassesError as error:
        if not is_trained:
            raise
        command = provenance.command_for_a_new_run(settings)
        raise UserError(f"{error} To learn the data's classes with the same recipe, run:\n  {command}") from None
    for name in [*["train"] * params.trains, *[params.eval_split] * params.evaluates]:
        data.split(name)
    return data


def settle(
    command: Values, facts: Facts, devices: Devices, export: Export | None = None, job: Job | None = None
) -> tuple[Settings, DataSet | None, Origin]:
    """`facts` are those of the model folder. There is data for every mode that reads it."""
    job = job or Job()
    origin = Origin(export=export) if export else origins.find(resolve(command, facts), facts)
    seen = origin.checkpoint.state["examples_seen"] if origin.checkpoint else 0
    demo = precedence.given_values([precedence.recipe_path("demo")], [], {})
    facts = dataclasses.replace(facts, step=origin.step, examples_seen=seen, weights=origin.start, demo_recipe=demo)
    settings = resolve(command, facts)
    checks.refuse_conflicts(params := settings.params, settings.given)
    with runtime.on_this_cpu():
        data = data_of(settings, job) if params.needs_data else None
        if data and params.unlabeled_dir and params.teacher and params.trains:
            data = unlabeled.added_to(data, params)
        if backbones.is_registered(params.backbone):
            model = keras_backbone.stock_model(params.backbone, params.largest_size)
            facts = dataclasses.replace(facts, own_activations=keras_backbone.activations(model))
    facts = dataclasses.replace(facts, data=data.facts if data else None, devices=devices)
    settings = resolve(command, facts)
    # A call that stops short of a length that was given, or of a run that has begun, keeps that schedule.
    has_length = settings.given.keys() & {"train_steps", "train_epochs"} or facts.has_checkpoint
    if (last := job.last_step(origin.step)) and not (has_length and last <= settings.params.train_steps):
        settings = resolve(command | {"train_steps": last, "train_epochs": None}, facts)
    if data and params.mode != "export":  # Any images can calibrate an export.
        data = _checked(data, settings, devices, facts.has_checkpoint)
    if not params.trains:
        origin.notice_missing_average([n for n in ("moving_average_decay", "export_moving_average") if command.get(n)])
        settings = origin.applied_to(settings)
    return settings, data, origin
