"""--mode=export."""

from resnet.evaluation import operating
from resnet.export import writing
from resnet.modes import trained_model
from resnet.startup.context import Context, Outcome


def run(context: Context) -> Outcome:
    model = trained_model.for_export(context)
    refit_on = operating.images_to_refit_on(model, context)
    skips_repeat = context.job.skips_repeated_export
    path = writing.export(model, context.settings.given, context.data_if_read, refit_on, skips_repeat)
    return Outcome(export_path=path)
