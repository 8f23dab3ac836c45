"""The first lines of a run, which say what was chosen."""

import numpy as np

from resnet.catalog import backbones, transformer
from resnet.catalog.head import Head
from resnet.common.base import console
from resnet.common.base.errors import some
from resnet.common.devices.facts import Devices
from resnet.common.estimator.specs import EstimatorSpec
from resnet.common.optim.schedules import Schedule
from resnet.datasets.discovery import DataSet
from resnet.settings.params import SCHEMA, Params
from resnet.trained.origin import Origin

Lines = list[tuple[str, str]]
_SCHEDULE_POINTS = 400
_GOOD_WEIGHTS = {backbones.RESNET: "timm/resnet18.a1_in1k", transformer.NAME: "facebook/dinov2-small"}


def _weights(params: Params, origin: Origin) -> str:
    if origin.folds:
        return f"the mean of the {origin.folds} folds of {params.model_dir}"
    if origin.checkpoint:
        return f"{'resuming' if params.trains else 'from'} step {origin.step} of {params.model_dir}"
    if (start := origin.start) is None:
        if backbones.is_registered(params.backbone):
            return f"as {params.backbone} builds them"
        better = _GOOD_WEIGHTS.get(params.backbone, "imagenet")
        return f"random (on a small data set, --resnet_checkpoint={better} does far better)"
    if origin.keeps_head(params) or not start.num_classes:
        return start.source
    skipped = [name for name in start.arrays if origin.starts_anew(params, name)]
    skipped_text = " and ".join(sorted(skipped, reverse=True)) if len(skipped) == 2 else some(skipped)
    return f"{start.source}, with a new head; skipped {skipped_text} (for {start.num_classes:,} classes)"


def of_model(params: Params, devices: Devices, data: DataSet | None, origin: Origin) -> Lines:
    lines = [] if origin.export else [("Device", f"{devices.describe()}, {params.precision}")]
    if not origin.export and params.mode != "export":
        lines.append(("Engine", devices.describe_engine()))
    if data is not None:
        counts = ", ".join(f"{split.count:,} {name}" for name, split in data.splits.items())
        lines.append(("Data", f"{data.location}: {counts} images"))
        lines += data.lines
    lines.append(("Classes", f"{params.num_label_classes:,}: {some(params.class_names)}"))
    if origin.export:
        return [*lines, ("Export", f"{origin.export.path}, at {params.pixels}")]
    lines.append(("Network", f"{params.describe_network()} at {params.pixels}"))
    if params.head != Head():
        lines.append(("Head", params.head.describe()))
    return [*lines, ("Weights", _weights(params, origin))]


def rates(params: Params, spec: EstimatorSpec) -> list[tuple[int, float]]:
    """The rate that training will use, at steps spread over the run."""
    steps = np.unique(np.linspace(0, params.train_steps - 1, _SCHEDULE_POINTS).astype(int))
    return [(step, spec.rate_at(step)) for step in steps.tolist()]


def _rate(params: Params, spec: EstimatorSpec) -> str:
    if not isinstance(schedule := spec.learning_rate, Schedule):
        return f"peak rate {max(rate for _, rate in rates(params, spec)):.3g}, from the model_fn's learning_rate"
    is_scaled = params.rule.rate_setting == "base_learning_rate"
    base = f" (base_learning_rate {params.base_learning_rate:g})" * is_scaled
    return f"peak rate {schedule.peak:.3g}{base}, {schedule.kind} decay"


def of_training(params: Params, spec: EstimatorSpec) -> Lines:
    epochs = (params.train_steps + params.schedule_offset) / params.steps_per_epoch
    lines = [
        ("Training", f"{params.train_steps:,} steps ({epochs:.3g} epochs) at batch {params.train_batch_size:,}"),
        ("Optimizer", f"{params.optimizer}, {_rate(params, spec)}, weight decay {params.weight_decay:g}"),
    ]
    methods = [
        f"{name}={some(value).replace(' ', '') if field.is_list else value}"
        for name, field in SCHEMA.fields.items()
        if field.rules.method and (value := getattr(params, name)) != field.default
    ]
    if methods:
        lines.append(("Methods", ", ".join(methods)))
    if params.grad_accum_steps > 1:
        at_once = params.train_batch_size // params.grad_accum_steps // params.num_cores
        lines.append(("Memory", f"each step accumulates {params.grad_accum_steps} parts of {at_once} images a replica"))
    if params.freeze != "none":
        until = "" if params.unfreeze_epoch is None else f" until epoch {params.unfreeze_epoch:g}"
        crops = "random crops" if params.augment_while_frozen else "centre crops"
        lines.append(("Frozen", f"up to {params.freeze}{until}, on {crops} (--freeze=none trains every layer)"))
    return lines


def show(params: Params, devices: Devices, data: DataSet | None, origin: Origin) -> None:
    console.titled(of_model(params, devices, data, origin))
    if data is not None and params.has_fake_data:
        console.notice("The data is fake: constant tensors, good for timing only.")
    if params.trains and params.freeze != "none" and not (origin.arrays or backbones.is_registered(params.backbone)):
        console.warning("The frozen layers will keep their random weights. Did you mean to give --resnet_checkpoint?")
