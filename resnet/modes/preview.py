"""--preview: sets training up, and writes its schedule and a batch of images in place of training."""

from resnet.common.base import console
from resnet.export import writing
from resnet.report import preview
from resnet.run import setup
from resnet.startup import summary
from resnet.startup.context import Context, Outcome


def run(context: Context) -> Outcome:
    params = context.params
    setup.check_data(context)
    if params.exports:
        writing.precheck(params)
    spec = setup.build(context, context.job.model_fn, context.origin.step).executor.spec
    training_lines = summary.training_lines(params, spec)
    console.titled(training_lines)
    lines = summary.model_lines(context) + training_lines
    preview.write(context.settings, context.data.split("train"), lines, summary.learning_rates(params, spec))
    return Outcome()
