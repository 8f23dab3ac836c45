"""What every mode that trains does first: checks the data, and builds the network from its origin."""

from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.datasets import class_weights
from resnet.run import teacher
from resnet.run.inputs import Inputs
from resnet.startup import crop_check
from resnet.startup.context import Context
from resnet.startup.provenance import Provenance
from resnet.trained import opening
from resnet.training.model_fn import Classifier, ModelFn, build_executor


def check_data(context: Context) -> Provenance:
    """Returns the data's provenance, after refusing or warning of what is wrong with it."""
    params = context.params
    provenance = Provenance(context.settings, context.data, context.origin)
    provenance.refuse_moved_classes(context.job.caller)
    provenance.warn_of_untrained_classes()
    if params.evaluates:
        provenance.warn_of_seen_images(params.eval_split)
    crop_check.warn_of_what_is_dropped(context.settings, context.data.split("train"))
    return provenance


def build(context: Context, model_fn: ModelFn | None, first_step: int) -> Inputs:
    """Returns the run's input, joined to its network, which is on the devices with the origin's weights."""
    params = context.params
    engine = context.engine
    origin = context.origin
    if engine.largest(origin.step) != -engine.largest(-origin.step):
        raise UserError("The workers see different checkpoints. They must share --model_dir, as a bucket or a mount.")
    with runtime.on_this_cpu():
        classifier = Classifier(params, class_weights.resolve(params, context.data.split("train")))
    executor = build_executor(classifier, engine, teacher.added_to(model_fn, params, context.data, first_step))
    if origin.checkpoints or origin.pretrained:
        opening.uncalibrated(origin, params, uses_averages=False).load_into(executor)
    shared_features = context.job.shared_features
    return Inputs(context.settings, context.data, classifier, executor, context.stopwatch, shared_features)
