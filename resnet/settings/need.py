"""What a setting may need to have an effect. Each declaration lists its own, and a run says which are not met."""

from resnet.catalog import transformer
from resnet.common.config.schema import Need

OTHER_MODE = "with --mode="
_MODE, _TRAINING = OTHER_MODE + "{mode}", ("train", "train_and_eval", "find_lr")


def on(name: str) -> Need:
    return Need(lambda p: getattr(p, name), f"without {name}")


def mode(*modes: str) -> Need:
    return Need(lambda p: p.mode in modes, _MODE)


def schedule(*kinds: str) -> Need:
    return Need(lambda p: p.lr_schedule in kinds, "with lr_schedule={lr_schedule}")


def rate_from(name: str) -> Need:
    return Need(lambda p: p.rule.rate_setting == name, "with optimizer={optimizer}, which has another setting for it")


def _trains_more_than(*frozen: str) -> Need:
    return Need(lambda p: p.freeze not in frozen or p.unfreeze_epoch is not None, "with freeze={freeze}")


TRAINING, PERIODIC, PREDICTION = mode(*_TRAINING), mode("train_and_eval"), mode("predict")
BATCHES, DEVICES = mode(*_TRAINING, "eval"), mode(*_TRAINING, "eval", "predict", "audit")
PREDICTION_ROWS = Need(lambda p: p.mode == "predict" or (p.trains and p.num_folds), _MODE)
FITTING = mode("train", "train_and_eval", "eval", "predict", "export")
ONCE = Need(lambda p: p.eval_timeout is None, "with eval_timeout")
ONE_CLASS = Need(lambda p: not p.multi_label, "with multi_label")
DATA = Need(lambda p: p.needs_data, _MODE)
EVALUATION = Need(lambda p: p.evaluates, _MODE)
EXPORTING = Need(lambda p: p.exports, _MODE)
EXPORT_DIR = Need(lambda p: p.exports or p.mode not in ("train", "train_and_eval"), "without export_dir")
SAVED_MODEL = Need(lambda p: "saved_model" in p.export_formats, "without saved_model in export_formats")
INT8 = Need(lambda p: p.exports_int8, "without litert_int8 in export_formats")
PROFILING = Need(lambda p: p.profiles, "without profile_every_n_steps or profile_every_n_secs")
TPU = Need(lambda p: p.use_tpu, "without a TPU")
REAL_DATA = Need(lambda p: not p.has_fake_data, "on fake data")
OPTIMIZED = Need(lambda p: p.input_pipeline != "basic", "with input_pipeline=basic")
CROPPING = Need(lambda p: p.resize_mode == "crop", "with resize_mode={resize_mode}")
RESNET = Need(lambda p: p.is_resnet, "with backbone={backbone}")
DINOV2 = Need(lambda p: p.backbone == transformer.NAME, "with backbone={backbone}")
BOTTLENECKS = Need(lambda p: p.architecture.has_bottlenecks, "with resnet_depth={resnet_depth}")
BATCH_NORM = Need(lambda p: p.has_batch_norm, "on a network without batch norm")
WARMUP = Need(lambda p: p.warmup_epochs != 0, "without a warm-up")
EPOCHS = Need(lambda p: p.train_epochs is not None, "with train_steps")
BINARY_LOSS = Need(lambda p: p.loss == "binary_cross_entropy", "without loss=binary_cross_entropy")
RANDAUGMENT = Need(lambda p: p.augment_name not in (None, "autoaugment"), "without augment_name=randaugment")
FREEZING = Need(lambda p: p.freeze != "none", "with freeze=none")
BACKBONE_TRAINS, STAGES_TRAIN = _trains_more_than("backbone"), _trains_more_than("stage3", "backbone")
AUGMENTING = Need(
    lambda p: p.freeze == "none" or p.augment_while_frozen or p.unfreeze_epoch is not None,
    "while layers are frozen, unless --augment_while_frozen",
)
