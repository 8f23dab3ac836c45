"""The first lines of a run, which say what was chosen."""

from resnet.architecture import HEAD_VARIABLES
from resnet.common import console
from resnet.common.errors import some
from resnet.job import Job


def _weights(job: Job) -> str:
    if job.checkpoint is not None:
        return f"{'resuming' if job.params.trains else 'from'} step {job.step} of {job.params.model_dir}"
    if job.start_weights is None:
        return "random (on a small data set, --resnet_checkpoint=timm/resnet18.a1_in1k does far better)"
    if job.keeps_head or not job.start_weights.num_classes:
        return job.start_weights.source
    skipped = f"{' and '.join(HEAD_VARIABLES)} ({job.start_weights.num_classes:,} other classes)"
    return f"{job.start_weights.source}, with a new head; skipped {skipped}"


def _recipe(job: Job) -> list[tuple[str, str]]:
    params = job.params
    epochs = (params.train_steps + job.schedule_offset) / params.steps_per_epoch
    peak = params.base_learning_rate * params.train_batch_size / 256
    lines = [
        ("Training", f"{params.train_steps:,} steps ({epochs:.3g} epochs) at batch {params.train_batch_size:,}"),
        (
            "Optimizer",
            f"{params.optimizer}, peak rate {peak:.3g} (base_learning_rate {params.base_learning_rate:g}), "
            f"{params.lr_schedule} decay, weight decay {params.weight_decay:g}",
        ),
    ]
    if params.grad_accum_steps > 1:
        at_once = params.train_batch_size // params.grad_accum_steps // job.devices.replicas
        lines.append(("Memory", f"each step accumulates {params.grad_accum_steps} parts of {at_once} images a replica"))
    if params.freeze != "none":
        until = "" if params.unfreeze_epoch is None else f" until epoch {params.unfreeze_epoch:g}"
        crops = "random crops" if params.augment_while_frozen else "centre crops"
        lines.append(("Frozen", f"up to {params.freeze}{until}, on {crops} (--freeze=none trains every layer)"))
    return lines


def show(job: Job) -> None:
    params = job.params
    kind = "pre-activation " if params.pre_activation else ""
    lines = [("Device", f"{job.devices.describe()}, {params.precision}")]
    if job.data is not None:
        counts = ", ".join(f"{split.count:,} {name}" for name, split in job.data.splits.items())
        lines.append(("Data", f"{job.data.location}: {counts} images"))
    lines.append(("Classes", f"{params.num_label_classes:,}: {some(params.class_names)}"))
    lines.append(("Network", f"{kind}ResNet-{params.resnet_depth} at {params.image_size} px"))
    lines.append(("Weights", _weights(job)))
    for title, text in lines + (_recipe(job) if params.trains else []):
        console.info(f"{title + ':':<11}{text}")
    if params.trains and params.freeze != "none" and job.checkpoint is None and job.start_weights is None:
        console.warning("The frozen layers will keep their random weights. Did you mean to give --resnet_checkpoint?")
