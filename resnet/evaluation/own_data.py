"""The data that a model's thresholds and temperature are fitted on, and the input that runs the model over it."""

import dataclasses

from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.config.schema import Scope
from resnet.common.engines.tf_distribute import TensorFlowEngine
from resnet.datasets import discovery
from resnet.datasets.data_set import DataSet
from resnet.export import writing
from resnet.run.inputs import Inputs
from resnet.settings import checks, model_folder, resolution
from resnet.settings.params import SCHEMA, Given
from resnet.startup import settling
from resnet.startup.context import Context
from resnet.training.model_fn import Classifier, build_executor


def of_the_command(context: Context) -> DataSet:
    """Returns the data that the command names, or else its model folder. Raises UserError if there is none."""
    data = context.data_if_read
    if data is None:
        checks.check_data_dir(context.params)
        data = settling.find_data(context.settings.draft, context.job, context.origin)
    return data.for_model(context.settings)


def of_the_model(context: Context) -> DataSet | None:
    """Returns the data that the model folder names, or None if it names none. Raises UserError if it is gone."""
    saved = model_folder.read(context.params.model_dir) if context.origin.checkpoints else None
    if saved is None or not saved.in_force.get("data_dir"):
        return None
    values = context.settings.given
    command = Given(values).without([*SCHEMA.within(values, Scope.DATA), "eval_split"]).updated(mode="predict")
    draft = resolution.make_draft(command, dataclasses.replace(context.settings.draft.facts, saved=saved))
    checks.check_data_dir(draft)
    return discovery.discover(draft).for_model(context.settings)


def new_inputs(context: Context, data: DataSet) -> Inputs:
    """With several hosts, each fits alone on its CPU, since the others would have to join in every call."""
    if context.engine.devices.is_one_process:
        classifier = Classifier(context.params)
        executor = build_executor(classifier, context.engine, context.job.model_fn)
    else:
        classifier = Classifier(dataclasses.replace(writing.portable(context.params), jit_compile=False))
        executor = build_executor(classifier, TensorFlowEngine(), context.job.model_fn)
    return Inputs(context.settings, data, classifier, executor, Stopwatch())


def require_real_validation(data: DataSet, settings: str) -> None:
    if not data.split("validation").shards:
        raise UserError(f"{settings} are fitted on real images, and this data is fake.")
