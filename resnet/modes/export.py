"""--mode=export."""

from resnet.export import writing
from resnet.modes import trained_model
from resnet.startup.context import Context, Outcome


def run(context: Context) -> Outcome:
    model = trained_model.for_export(context)
    path = writing.export(model, context.settings.given, context.data_if_read, context.job.skips_repeated_export)
    return Outcome(export_path=path)
