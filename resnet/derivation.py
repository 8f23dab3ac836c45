"""Works out the settings that the user left open, from the start weights, the data and the machine."""

import dataclasses
import importlib
import math
import os

from resnet import backbones, class_names, device_settings
from resnet.common import console, yaml_text
from resnet.common.distribution import Devices
from resnet.common.errors import UserError
from resnet.common.settings import Settings
from resnet.datasets import DataSet
from resnet.resnet_params import AUGMENTATIONS, SCHEMA, Params
from resnet.start_weights import StartWeights

_FINE_TUNING_EPOCHS, _FINE_TUNING_LEAST_STEPS = 4, 60
_SCRATCH_EPOCHS, _SCRATCH_LEAST_STEPS = 30, 200
_HEAD_EPOCHS = 20
_LEAST_LARS_BATCH = 2000
_WEIGHT_DECAYS = {"momentum": 1e-4, "lars": 1e-4, "adamw": 0.05, "lamb": 0.02}


def from_start_weights(settings: Settings[Params], weights: StartWeights) -> None:
    network = {"backbone": weights.backbone} | (
        dataclasses.asdict(weights.architecture) if weights.architecture else {}
    )
    head = dataclasses.asdict(weights.head) if weights.offers_head else {}
    fixed = network if settings.params.trains else network | head  # Training can start another head.
    for name, value in fixed.items():
        if name not in weights.guessed and (settings.given.get(name, value) or None) != (value or None):
            raise UserError(f"{weights.source} has {name}={value}, but {settings.given[name]} was asked for. Drop one.")
    settings.derive(**network, **head, **weights.preprocessing)


def from_backbone(settings: Settings[Params]) -> None:
    if settings.params.backbone != backbones.RESNET:
        entry = backbones.find(settings.params.backbone)
        settings.derive(**entry.preprocessing, **dataclasses.asdict(entry.default_head))


def for_demo(settings: Settings[Params]) -> None:
    """From scratch, `--data_dir=demo` brings its own recipe, just above the defaults."""
    folder = next(iter(importlib.import_module("resnet.configs").__path__))
    recipe = SCHEMA.parse(yaml_text.read_mapping(os.path.join(folder, "demo.yaml")))
    if "train_steps" in settings.given:
        del recipe["train_epochs"]
    if settings.params.backbone != backbones.RESNET:
        del recipe["resnet_depth"]
        recipe["image_size"] = max(recipe["image_size"], backbones.find(settings.params.backbone).least_size)
    if settings.params.enable_lars or settings.given.keys() & {"optimizer", "base_learning_rate"}:
        # Neither suits another value of the other.
        del recipe["optimizer"], recipe["base_learning_rate"]
    settings.derive(**recipe)


def _offered_classes(params: Params, data: DataSet | None, weights: StartWeights | None) -> tuple[tuple[str, ...], int]:
    """The names and the count, where known: the data's when training, else those of the weights."""
    if not params.trains or data is None:
        return (weights.class_names, weights.num_classes) if weights else ((), 0)
    if data.class_names:
        return data.class_names, data.num_classes
    # Records without names are taken to be of the classes that weights with as many have, or of ImageNet's.
    count = data.num_classes or params.num_label_classes
    known = [weights.class_names if weights else (), class_names.imagenet()]
    return next((names for names in known if len(names) == count), ()), data.num_classes


def classes(settings: Settings[Params], data: DataSet | None, weights: StartWeights | None) -> None:
    names, count = _offered_classes(settings.params, data, weights)
    names = settings.params.class_names or names
    settings.derive(num_label_classes=len(names) or count or 1000)
    wanted = settings.params.num_label_classes
    if wanted < 2:
        raise UserError("The records have only one label. A classifier needs two classes or more.")
    if wanted < len(names) or (wanted > len(names) and "class_names" in settings.given):
        raise UserError(f"num_label_classes is {wanted}, but there are {len(names):,} classes. Leave it unset.")
    if 0 < count < wanted and not settings.is_set("class_names"):
        console.notice(f"num_label_classes is {wanted}, though the data has {count} classes.")
    settings.derive(class_names=class_names.numbered(wanted, names))


def counts(settings: Settings[Params], data: DataSet) -> None:
    for name, split in (("num_train_images", "train"), ("num_eval_images", settings.params.eval_split)):
        if split not in data.splits:
            continue
        count = data.splits[split].count
        settings.derive(**{name: count})
        given = getattr(settings.params, name)
        if given != count and split == "train" and settings.params.trains:
            console.notice(f"The schedule takes {given:,} images for an epoch ({name}), but the data has {count:,}.")
        elif given != count and split != "train" and settings.params.evaluates:
            console.notice(f"Evaluating {min(given, count):,} of the {count:,} {split} images: {name} is {given:,}.")


def _imagenet_recipe(settings: Settings[Params], devices: Devices) -> None:
    """tensorflow/tpu's defaults, which are those of Params, for 90 epochs."""
    if devices.kind == "TPU":
        settings.derive(train_batch_size=1024)
    settings.derive(optimizer="momentum", lr_schedule="step", min_crop_area=0.08, eval_resize="bicubic")
    settings.derive(label_smoothing=0.0, freeze="none", bn_refresh_batches=0)


def _fine_tuning_recipe(settings: Settings[Params], devices: Devices) -> None:
    expects_momentum = "base_learning_rate" in settings.given or "momentum" in settings.given
    settings.derive(optimizer="momentum" if expects_momentum else "adamw", label_smoothing=0.1)
    settings.derive(freeze="stage3" if devices.kind == "CPU" else "none")


def base_learning_rate(params: Params, fine_tuning: bool) -> float:
    trained = params.freeze if params.unfreeze_epoch is None else "none"
    if params.optimizer == "lamb":  # "ResNet strikes back" has 0.005 at batch 2,048, and LAMB scales with the root.
        return float(f"{0.005 * math.sqrt(params.train_batch_size / 2048) * 256 / params.train_batch_size:.3g}")
    if params.optimizer != "adamw":
        return 0.4 if fine_tuning and trained == "backbone" else 0.1
    rate = {"backbone": 0.04, "stage3": 0.008}.get(trained, 0.004) if fine_tuning else 0.008
    # Adam's best rate grows with the root of the batch, so linear scaling from batch 32 would overshoot on a TPU.
    return float(f"{rate * math.sqrt(min(32 / params.train_batch_size, 1.0)):.3g}")


def _length(settings: Settings[Params], epochs: int, least_steps: int, steps_done: int, examples_seen: int) -> float:
    """Settles train_steps, and returns the schedule's offset."""
    if "train_steps" in settings.given:
        return 0.0
    params = settings.params
    settings.derive(train_epochs=float(max(epochs, math.ceil(least_steps / params.steps_per_epoch))))
    # tensorflow/tpu counts whole steps per epoch: 112,590 for 90 epochs of ImageNet.
    per_epoch = math.floor(params.steps_per_epoch) if params.steps_per_epoch >= 1000 else params.steps_per_epoch
    offset = examples_seen / params.train_batch_size - steps_done
    steps = max((settings.params.train_epochs or 0) * per_epoch, params.min_train_steps)
    settings.derive(train_steps=max(math.ceil(steps - offset - 1e-9), 1))
    return offset


def recipe(settings: Settings[Params], devices: Devices, steps_done: int, examples_seen: int) -> float:
    """Settles the training recipe, and returns the schedule's offset."""
    params = settings.params
    fine_tuning = bool(params.resnet_checkpoint)
    if params.compresses:
        settings.derive(freeze="none")
    if params.quantization_aware:  # The ranges of the last batch alone would be a matter of luck.
        settings.derive(bn_refresh_batches=8)
    if params.enable_lars or params.optimizer == "lars":
        settings.derive(optimizer="lars", lr_schedule="poly")
    if params.num_train_images >= 1_000_000 and params.num_label_classes in (1000, 1001):
        _imagenet_recipe(settings, devices)
        epochs, least_steps = 90, 1
    elif fine_tuning:
        _fine_tuning_recipe(settings, devices)
        epochs = (
            _HEAD_EPOCHS if settings.params.freeze == "backbone" and not params.unfreeze_epoch else _FINE_TUNING_EPOCHS
        )
        epochs, least_steps = epochs + math.ceil(params.unfreeze_epoch or 0), _FINE_TUNING_LEAST_STEPS
    else:
        epochs, least_steps = _SCRATCH_EPOCHS, _SCRATCH_LEAST_STEPS
    batch = device_settings.default_batch(params, devices, params.num_train_images)
    if (inherited := settings.derived.get("train_batch_size")) and inherited % devices.replicas:
        settings.force(train_batch_size=math.ceil(inherited / devices.replicas) * devices.replicas)
    settings.derive(train_batch_size=batch, optimizer="momentum", freeze="none")
    device_settings.derive_accumulation(settings, devices)
    params = settings.params
    if params.optimizer == "lars" and params.train_batch_size < _LEAST_LARS_BATCH and not params.poly_rate:
        console.warning(
            f"LARS's usual rates are for batches of thousands. At {params.train_batch_size}, set poly_rate."
        )
    asks_for_augmentation = any(getattr(params, name) != SCHEMA.fields[name].default for name in AUGMENTATIONS)
    settings.derive(
        base_learning_rate=base_learning_rate(params, fine_tuning),
        weight_decay=_WEIGHT_DECAYS[params.optimizer],
        clip_gradient_norm=float(params.optimizer == "lamb"),
        label_smoothing=0.0,
        lr_schedule="cosine",
        min_crop_area=0.35,
        eval_resize="antialiased_bicubic",
        augment_while_frozen=asks_for_augmentation or params.freeze not in ("stage3", "backbone"),
        bn_refresh_batches=min(max(256 // params.train_batch_size, 2), 32),
    )
    offset = _length(settings, epochs, least_steps, steps_done, examples_seen)
    steps, per_epoch = settings.params.train_steps, params.steps_per_epoch
    many_short_epochs = per_epoch < 1000 and steps > 10 * per_epoch
    one_epoch = math.floor(per_epoch) if per_epoch >= 1000 else math.ceil(per_epoch)
    settings.derive(
        steps_per_eval=math.ceil(steps / 10) if many_short_epochs else max(one_epoch, min(steps, 10)),
        log_step_count_steps=min(max(steps // 20, 1), 64),
    )
    return offset
