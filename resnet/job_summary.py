"""The first lines of a run, which say what was chosen."""

from resnet import backbones, optimization
from resnet.common import console
from resnet.common.errors import some
from resnet.head import Head
from resnet.job import Job
from resnet.resnet_params import AUGMENTATIONS, FAKE_DATA, SCHEMA

_METHODS = (
    *AUGMENTATIONS,
    *("dropblock_groups", "drop_connect_rate", "dropout_rate", "moving_average_decay", "loss", "class_weights"),
    *("backbone_lr_factor", "layer_lr_decay", "early_stopping_patience", "eval_flip"),
    *("target_sparsity", "prune_2_of_4", "weight_clusters", "quantization_aware"),
)


def _weights(job: Job) -> str:
    if job.checkpoint is not None:
        return f"{'resuming' if job.params.trains else 'from'} step {job.step} of {job.params.model_dir}"
    if job.start_weights is None:
        if backbones.is_registered(job.params.backbone):
            return f"as {job.params.backbone} builds them"
        better = "timm/resnet18.a1_in1k" if job.params.backbone == backbones.RESNET else "imagenet"
        return f"random (on a small data set, --resnet_checkpoint={better} does far better)"
    weights = job.start_weights
    if job.keeps_head or not weights.num_classes:
        return weights.source
    skipped = list(filter(job.starts_anew, weights.arrays))
    skipped_text = " and ".join(sorted(skipped, reverse=True)) if len(skipped) == 2 else some(skipped)
    return f"{weights.source}, with a new head; skipped {skipped_text} (for {weights.num_classes:,} classes)"


def _recipe(job: Job) -> list[tuple[str, str]]:
    params = job.params
    epochs = (params.train_steps + job.schedule_offset) / params.steps_per_epoch
    peak = optimization.schedule(params).peak
    base = "" if params.optimizer == "lars" else f" (base_learning_rate {params.base_learning_rate:g})"
    lines = [
        ("Training", f"{params.train_steps:,} steps ({epochs:.3g} epochs) at batch {params.train_batch_size:,}"),
        (
            "Optimizer",
            f"{params.optimizer}, peak rate {peak:.3g}{base}, "
            f"{params.lr_schedule} decay, weight decay {params.weight_decay:g}",
        ),
    ]
    methods = {name: value for name in _METHODS if (value := getattr(params, name)) != SCHEMA.fields[name].default}
    if methods:
        shown = (
            f"{name}={some(value).replace(' ', '') if isinstance(value, tuple) else value}"
            for name, value in methods.items()
        )
        lines.append(("Methods", ", ".join(shown)))
    if params.grad_accum_steps > 1:
        at_once = params.train_batch_size // params.grad_accum_steps // job.devices.replicas
        lines.append(("Memory", f"each step accumulates {params.grad_accum_steps} parts of {at_once} images a replica"))
    if params.freeze != "none":
        until = "" if params.unfreeze_epoch is None else f" until epoch {params.unfreeze_epoch:g}"
        crops = "random crops" if params.augment_while_frozen else "centre crops"
        lines.append(("Frozen", f"up to {params.freeze}{until}, on {crops} (--freeze=none trains every layer)"))
    return lines


def lines(job: Job) -> list[tuple[str, str]]:
    params = job.params
    lines = [("Device", f"{job.devices.describe()}, {params.precision}")]
    if job.data is not None:
        counts = ", ".join(f"{split.count:,} {name}" for name, split in job.data.splits.items())
        lines.append(("Data", f"{job.data.location}: {counts} images"))
    lines.append(("Classes", f"{params.num_label_classes:,}: {some(params.class_names)}"))
    if job.export is not None:
        return [*lines[1:], ("Export", f"{job.export.path}, at {params.image_size} px")]
    lines.append(("Network", f"{params.describe_network()} at {params.image_size} px"))
    if params.head != Head():
        lines.append(("Head", params.head.describe()))
    lines.append(("Weights", _weights(job)))
    return lines + (_recipe(job) if params.trains else [])


def show(job: Job) -> None:
    params = job.params
    for title, text in lines(job):
        console.info(f"{title + ':':<11}{text}")
    if job.data is not None and job.data.location in FAKE_DATA:
        console.notice("The data is fake: constant tensors, good for timing only.")
    is_random = job.checkpoint is None and job.start_weights is None and not backbones.is_registered(params.backbone)
    if params.trains and params.freeze != "none" and is_random:
        console.warning("The frozen layers will keep their random weights. Did you mean to give --resnet_checkpoint?")
