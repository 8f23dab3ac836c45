"""The settings that follow from the start weights and the data: the network, the classes and the recipe."""

import dataclasses
import math
from collections.abc import Iterator

from resnet.catalog import backbones, class_names, families
from resnet.catalog.backbone_spec import BackboneSpec
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.optim.rules import Trained
from resnet.settings import device_rules
from resnet.settings.draft import Draft, RuleSet
from resnet.settings.notices import Notice
from resnet.settings.params import AUGMENTATIONS, SCHEMA

FOLDER_RULES = RuleSet(lambda s: True)
DATA_RULES = RuleSet(lambda s: s.facts.devices)
TRAINING_RULES = RuleSet(device_rules.TRAINING_RULES.applies)
_FINE_TUNING_EPOCHS, _HEAD_EPOCHS, _FINE_TUNING_LEAST_STEPS = 4, 20, 60
_SCRATCH_EPOCHS, _SCRATCH_LEAST_STEPS = 30, 200


def _from_start_weights(s: Draft) -> Values:
    if (weights := s.facts.weights) is None:
        return {}
    network = {"backbone": weights.backbone} | (vars(weights.architecture) if weights.architecture else {})
    head = vars(weights.head) if weights.offers_head else {}
    for name, value in (network if s.learns_classes else network | head).items():  # Training can start another head.
        if name not in weights.guessed and (s.given.get(name, value) or None) != (value or None):
            raise UserError(f"{weights.source} has {name}={value}, but {s.given[name]} was asked for. Drop one.")
    return network | head | weights.preprocessing | ({} if s.learns_classes else weights.task.as_settings())


def _from_demo(s: Draft, backbone: BackboneSpec) -> Values:
    """From scratch, `--data_dir=demo` brings its own recipe."""
    if s.data_dir != "demo" or not s.trains or s.resnet_checkpoint or not (recipe := dict(s.facts.demo_recipe)):
        return {}
    if "train_steps" in s.given:
        del recipe["train_epochs"]
    if backbone.name != families.RESNET:  # The recipe is written for one.
        del recipe["resnet_depth"]
        recipe["image_size"] = max(recipe["image_size"], backbone.least_size)
    kept = s.kept.get("optimizer") if _keeps_optimizer(s) else None
    if s.enable_lars or s.given.keys() & {"optimizer", "base_learning_rate"} or kept not in (None, recipe["optimizer"]):
        del recipe["optimizer"], recipe["base_learning_rate"]  # Neither suits another value of the other.
    return recipe


def offered(s: Draft) -> Values:
    """What comes with the backbone, the start weights and the demo. It reads only settings that none of them has."""
    weights = _from_start_weights(s)
    name = (weights | s.kept | s.given).get("backbone", families.RESNET)
    backbone = backbones.find(name)
    from_backbone: Values = {}
    if backbones.family_of(name).sets_defaults:
        from_backbone = backbone.preprocessing | dataclasses.asdict(backbone.default_head)
    view = dict(s.mode_spec.default_view) if s.resnet_checkpoint == s.mode_spec.default_weights else {}
    return from_backbone | weights | view | _from_demo(s, backbone)


def _checkpoint(s: Draft) -> str | None:
    if not (s.early_stopping_patience and not s.follows_training and s.model_dir):
        return None
    return "best" if s.mode_spec.evaluates_periodically or s.facts.has_best else "latest"


def _checkpoint_if_used(s: Draft, wanted: str) -> str:
    """A run that neither evaluates nor exports says that the choice has no effect, so it must have none."""
    if s.uses_chosen_checkpoint:
        return wanted
    return _checkpoint(s) or "latest"


def _first_weights(s: Draft, wanted: str) -> str:
    """Once the folder has checkpoints, this only tells how its run began."""
    saved = s.facts.saved
    return (saved.in_force.get("resnet_checkpoint") or "") if saved and s.facts.has_checkpoint else wanted


FOLDER_RULES.defaults["checkpoint"] = _checkpoint
# A model folder or an export that does not say is of version 1.
FOLDER_RULES.defaults["split_version"] = lambda s: s.facts.saved and s.facts.saved.in_force.get("split_version", 1)
FOLDER_RULES.defaults["eval_split"] = lambda s: "test" if s.facts.is_ensemble else None
FOLDER_RULES.defaults["early_stopping_metric"] = lambda s: s.task.main_metric if s.task.setting else None
FOLDER_RULES.defaults["resnet_checkpoint"] = lambda s: s.mode_spec.default_weights or None
FOLDER_RULES.limits["checkpoint"] = _checkpoint_if_used
FOLDER_RULES.limits["resnet_checkpoint"] = _first_weights


def _adds_background(s: Draft) -> bool:
    """As tensorflow/tpu does for num_label_classes=1001. A folder keeps the classes that it has."""
    data, chosen = s.facts.data, s.kept | s.given
    is_asked = chosen.get("num_label_classes") == class_names.CLASSES_WITH_BACKGROUND and "class_names" not in chosen
    return bool(
        is_asked and s.learns_classes and data and data.starts_at_one and data.num_classes < chosen["num_label_classes"]
    )


def _classes_found(s: Draft) -> tuple[tuple[str, ...], int]:
    """The names and the count, where known: the data's when training, else those of the weights."""
    data, weights, chosen = s.facts.data, s.facts.weights, s.kept | s.given
    names, count = (weights.class_names, weights.num_classes) if weights else ((), 0)
    if s.learns_classes and data:
        # Records without names are taken to be of the classes that weights with as many have, or of ImageNet's.
        size = data.num_classes or chosen.get("num_label_classes", 1000) - _adds_background(s)
        alike = next((known for known in (names, class_names.imagenet()) if len(known) == size), ())
        names, count = (class_names.BACKGROUND,) * _adds_background(s) + (data.class_names or alike), data.num_classes
    return chosen.get("class_names") or names, count


def _enough_classes(s: Draft, wanted: int) -> int:
    names, _ = _classes_found(s)
    if wanted < 2:
        raise UserError("The records have only one label. A classifier needs two classes or more.")
    if wanted < len(names) or (wanted > len(names) and "class_names" in s.given):
        raise UserError(f"num_label_classes is {wanted}, but there are {len(names):,} classes. Leave it unset.")
    return wanted


def _count(s: Draft, split: str) -> int | None:
    return s.facts.data.counts.get(split) if s.facts.data else None


DATA_RULES.defaults |= {
    "num_label_classes": lambda s: len(_classes_found(s)[0]) or _classes_found(s)[1] or 1000,
    "class_names": lambda s: class_names.numbered(s.num_label_classes, _classes_found(s)[0]),
    "num_train_images": lambda s: _count(s, "train"),
    "num_eval_images": lambda s: _count(s, s.eval_split),
}
DATA_RULES.lasts |= dict.fromkeys(("num_label_classes", "class_names"), lambda s: True)
DATA_RULES.limits["num_label_classes"] = _enough_classes


def _is_imagenet(s: Draft) -> bool:
    """Then the defaults are tensorflow/tpu's."""
    return s.num_train_images >= 1_000_000 and s.num_label_classes in (1000, 1001)


def _fine_tunes(s: Draft) -> bool:
    return bool(s.resnet_checkpoint) and not _is_imagenet(s)


def _optimizer(s: Draft) -> str:
    if s.enable_lars:
        return "lars"
    # A command that was written for tensorflow/tpu expects momentum.
    return "adamw" if _fine_tunes(s) and not s.given.keys() & {"base_learning_rate", "momentum"} else "momentum"


def _keeps_optimizer(s: Draft) -> bool:
    """The checkpoint holds its state, so a new rate alone must not swap it for another."""
    return not s.enable_lars and not (s.facts.saved and s.facts.saved.in_force.get("enable_lars"))


def _base_learning_rate(s: Draft) -> float:
    frozen = s.freeze if s.unfreeze_epoch is None else "none"
    trained: Trained = "head" if frozen == "backbone" else "top" if frozen == "stage3" else "all"
    return s.rule.default_rate(s.train_batch_size, trained if s.resnet_checkpoint else "from scratch")


def _train_epochs(s: Draft) -> float | None:
    if "train_steps" in s.given:
        return None
    epochs, least_steps = (90, 1) if _is_imagenet(s) else (_SCRATCH_EPOCHS, _SCRATCH_LEAST_STEPS)
    if _fine_tunes(s):
        epochs = _HEAD_EPOCHS if s.freeze == "backbone" and not s.unfreeze_epoch else _FINE_TUNING_EPOCHS
        epochs, least_steps = epochs + math.ceil(s.unfreeze_epoch or 0), _FINE_TUNING_LEAST_STEPS
    return float(max(epochs, math.ceil(least_steps / s.steps_per_epoch)))


def schedule_offset(s: Draft) -> float:
    in_epochs = TRAINING_RULES.applies(s) and "train_steps" not in s.given
    return s.facts.examples_seen / s.train_batch_size - s.facts.step if in_epochs else 0.0


def _train_steps(s: Draft) -> int:
    # tensorflow/tpu counts whole steps per epoch: 112,590 for 90 epochs of ImageNet.
    per_epoch = math.floor(s.steps_per_epoch) if s.steps_per_epoch >= 1000 else s.steps_per_epoch
    steps = max((s.train_epochs or 0) * per_epoch, s.min_train_steps)
    return max(math.ceil(steps - schedule_offset(s) - 1e-9), 1)


def _steps_per_eval(s: Draft) -> int:
    steps, per_epoch = s.train_steps, s.steps_per_epoch
    # With its checkpoint and batch-norm statistics, an evaluation costs about five steps.
    least = 0 if s.early_stopping_patience else min(steps, 50)
    if per_epoch < 1000 and steps > 10 * per_epoch:
        return max(math.ceil(steps / 10), least)
    return max(math.floor(per_epoch) if per_epoch >= 1000 else math.ceil(per_epoch), min(steps, 10), least)


def _bn_refresh_batches(s: Draft) -> int:
    if s.quantization_aware:  # The ranges of the last batch alone would be a matter of luck.
        return 8
    between = min(s.steps_per_eval, s.train_steps) if s.mode_spec.evaluates_periodically else s.train_steps
    images = min(max(between * s.train_batch_size // 4, 64), 256)
    return 0 if _is_imagenet(s) else min(max(images // s.train_batch_size, 2), 32)


TRAINING_RULES.defaults |= {
    "train_batch_size": lambda s: (
        1024 if _is_imagenet(s) and s.use_tpu else device_rules.default_batch(s, s.num_train_images)
    ),
    "train_epochs": _train_epochs,
    "train_steps": _train_steps,
    "steps_per_eval": _steps_per_eval,
    "log_step_count_steps": lambda s: min(max(s.train_steps // 20, 1), 64),
    "freeze": lambda s: "stage3" if _fine_tunes(s) and s.devices.kind == "CPU" and not s.compresses else "none",
    "augment_while_frozen": lambda s: (
        s.freeze not in ("stage3", "backbone")
        or any(getattr(s, name) != SCHEMA.fields[name].default for name in (*AUGMENTATIONS, "teacher"))
    ),
    "optimizer": _optimizer,
    "base_learning_rate": _base_learning_rate,
    "lr_schedule": lambda s: s.rule.default_schedule or ("step" if _is_imagenet(s) else "cosine"),
    "weight_decay": lambda s: s.rule.default_weight_decay,
    "clip_gradient_norm": lambda s: s.rule.default_clip_norm,
    "label_smoothing": lambda s: s.task.fine_tuning_label_smoothing if _fine_tunes(s) else 0.0,
    "bn_refresh_batches": _bn_refresh_batches,
    "random_crop": lambda s: s.resize_mode == "crop",
    "min_crop_area": lambda s: 0.08 if _is_imagenet(s) else 0.35,
    "eval_resize": lambda s: "bicubic" if _is_imagenet(s) else "antialiased_bicubic",
}
# The start weights or the first machine chose these, and a run must not become another when it moves.
TRAINING_RULES.lasts |= dict.fromkeys(("train_batch_size", "eval_resize"), lambda s: True)
TRAINING_RULES.lasts |= {"freeze": lambda s: not s.compresses, "optimizer": _keeps_optimizer}


def notices(s: Draft) -> Iterator[Notice]:
    if "resnet_checkpoint" in s.given and "resnet_checkpoint" in s.derived:
        yield Notice(f"resnet_checkpoint has no effect: {s.model_dir} has checkpoints of its own.")
    if _adds_background(s):
        yield Notice("With 1,001 classes, class 0 is the background and label 1 is class 1, as in tensorflow/tpu.")
    elif 0 < (count := _classes_found(s)[1]) < s.num_label_classes and "class_names" not in s.kept | s.given:
        yield Notice(f"num_label_classes is {s.num_label_classes}, though the data has {count} classes.")
    if s.trains and (images := _count(s, "train")) not in (None, given := s.num_train_images):
        yield Notice(
            f"The schedule takes {given:,} images for an epoch (num_train_images), but the data has {images:,}."
        )
    if s.evaluates and (images := _count(s, s.eval_split)) and images != (given := s.num_eval_images):
        yield Notice(
            f"Evaluating {min(given, images):,} of {images:,} {s.eval_split} images: num_eval_images is {given:,}."
        )
    if s.trains and s.train_batch_size < s.rule.least_batch and (rate := s.rule.rate_setting) not in s.given:
        yield Notice(
            f"The usual rates of {s.optimizer} are for larger batches. At {s.train_batch_size}, set {rate}.",
            is_warning=True,
        )
