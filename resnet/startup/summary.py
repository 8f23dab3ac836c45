"""The first lines of a run, which say what was chosen."""

import numpy as np

from resnet.catalog.head import Head
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.base import console
from resnet.common.base.errors import short_list
from resnet.common.estimator.specs import EstimatorSpec
from resnet.common.optim.schedules import Schedule
from resnet.settings.params import SCHEMA, Params
from resnet.startup.context import Context
from resnet.trained import origin as origins
from resnet.trained.origin import Origin

Lines = list[tuple[str, str]]
_SCHEDULE_POINTS = 400


def _describe_pretrained(weights: PretrainedWeights, params: Params) -> str:
    if origins.keeps_head(weights, params) or not weights.num_classes:
        return weights.source
    skipped = [name for name in weights.arrays if origins.starts_anew(weights, params, name)]
    skipped_text = " and ".join(sorted(skipped, reverse=True)) if len(skipped) == 2 else short_list(skipped)
    return f"{weights.source}, with a new head; skipped {skipped_text} (for {weights.num_classes:,} classes)"


def _describe_weights(origin: Origin, params: Params) -> str:
    if len(origin.checkpoints) > 1:
        return f"the mean of the {len(origin.checkpoints)} folds of {params.model_dir}"
    if origin.checkpoints:
        return f"{'resuming' if params.trains else 'from'} step {origin.step} of {params.model_dir}"
    if origin.pretrained:
        return _describe_pretrained(origin.pretrained, params)
    if params.family.brings_weights:
        return f"as {params.backbone} builds them"
    better = params.family.suggested_weights
    if not better:
        return "random"
    return f"random (on a small data set, --resnet_checkpoint={better} does far better)"


def device_and_data_lines(context: Context) -> Lines:
    """Returns the lines on the devices, the data and the classes."""
    params = context.params
    devices = context.engine.devices
    export = context.origin.export
    data = context.data_if_read
    lines = []
    if not export:
        lines.append(("Device", f"{devices.describe()}, {params.precision}"))
        if params.mode_spec.uses_devices:
            lines.append(("Engine", devices.describe_engine()))
    if data is not None:
        counts = ", ".join(f"{split.count:,} {name}" for name, split in data.splits.items())
        lines.append(("Data", f"{data.location}: {counts} images"))
        lines += data.lines
    title = "Classes" if params.task.has_classes else "Numbers"
    lines.append((title, f"{params.num_label_classes:,}: {short_list(params.class_names)}"))
    return lines


def model_lines(context: Context) -> Lines:
    """Returns the lines on the devices, the data, the network and its weights."""
    params = context.params
    export = context.origin.export
    lines = device_and_data_lines(context)
    if export:
        return [*lines, ("Export", f"{export.path}, at {params.pixels}")]
    lines.append(("Network", f"{params.describe_network()} at {params.pixels}"))
    if params.head != Head():
        lines.append(("Head", params.head.describe()))
    lines.append(("Weights", _describe_weights(context.origin, params)))
    return lines


def learning_rates(params: Params, spec: EstimatorSpec) -> list[tuple[int, float]]:
    """Returns the rate that training will use, at steps spread over the run."""
    steps = np.unique(np.linspace(0, params.train_steps - 1, _SCHEDULE_POINTS).astype(int))
    return [(step, spec.rate_at(step)) for step in steps.tolist()]


def _describe_schedule(params: Params, spec: EstimatorSpec) -> str:
    schedule = spec.learning_rate
    if not isinstance(schedule, Schedule):
        peak = max(rate for _, rate in learning_rates(params, spec))
        return f"peak rate {peak:.3g}, from the model_fn's learning_rate"
    text = f"peak rate {schedule.peak:.3g}"
    if params.rule.rate_setting == "base_learning_rate":
        text += f" (base_learning_rate {params.base_learning_rate:g})"
    return f"{text}, {schedule.kind} decay"


def _methods_in_use(params: Params) -> list[str]:
    methods = []
    for name, field in SCHEMA.fields.items():
        value = getattr(params, name)
        if field.declaration.method and value != field.default:
            shown = short_list(value).replace(" ", "") if field.is_list else value
            methods.append(f"{name}={shown}")
    return methods


def training_lines(params: Params, spec: EstimatorSpec) -> Lines:
    """Returns the lines on the schedule, the optimizer and what is frozen."""
    epochs = (params.train_steps + params.schedule_offset) / params.steps_per_epoch
    lines = [
        ("Training", f"{params.train_steps:,} steps ({epochs:.3g} epochs) at batch {params.train_batch_size:,}"),
        ("Optimizer", f"{params.optimizer}, {_describe_schedule(params, spec)}, weight decay {params.weight_decay:g}"),
    ]
    methods = _methods_in_use(params)
    if methods:
        lines.append(("Methods", ", ".join(methods)))
    if params.grad_accum_steps > 1:
        count = params.grad_accum_steps
        size = params.train_batch_size // count // params.num_cores
        lines.append(("Memory", f"each step accumulates {count} micro-batches of {size} images a replica"))
    if params.freeze != "none":
        until = "" if params.unfreeze_epoch is None else f" until epoch {params.unfreeze_epoch:g}"
        crops = "random crops" if params.augment_while_frozen else "centre crops"
        lines.append(("Frozen", f"up to {params.freeze}{until}, on {crops} (--freeze=none trains every layer)"))
    return lines


def show(context: Context) -> None:
    params = context.params
    console.titled(model_lines(context))
    if context.data_if_read is not None and params.has_fake_data:
        console.notice("The data is fake: constant tensors, good for timing only.")
    has_weights = context.origin.checkpoints or context.origin.pretrained or params.family.brings_weights
    if params.trains and params.freeze != "none" and not has_weights:
        console.warning("The frozen layers will keep their random weights. Did you mean to give --resnet_checkpoint?")
