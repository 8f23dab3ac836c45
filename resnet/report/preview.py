"""preview.html: the page of a run that has not begun."""

from collections.abc import Sequence

from resnet.common.base import console
from resnet.common.storage import files
from resnet.datasets.tfrecords.records import Split
from resnet.report import page, pictures, rendering
from resnet.report.charts import Points
from resnet.report.runs import Run
from resnet.settings import phases
from resnet.settings.resolution import Settings


def write(settings: Settings, train: Split, summary: Sequence[tuple[str, str]], rates: Points) -> None:
    """Writes the data, the schedule and a batch of the last phase, which has the strongest augmentation."""
    params = settings.params
    reached_phases = [phase for phase in phases.of(params) if phase.first_step < params.train_steps]
    run = Run(
        name=f"Preview of {files.basename(params.model_dir)}",
        summary=summary,
        settings=page.settings_table(settings.as_saved()),
        batch=pictures.training_batch(train, params, reached_phases[-1]),
        schedule=rates,
        class_examples=pictures.class_examples(train, params),
    )
    path = files.join(params.model_dir, "preview.html")
    files.write_text(path, rendering.page([run]))
    console.info(f"Nothing was trained. The schedule and a batch are in {path}.")
