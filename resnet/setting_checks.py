"""Refuses commands that cannot work, and says which of the user's settings have no effect."""

import dataclasses
import importlib.util
from collections.abc import Iterator, Sequence

from resnet import backbones, exports, head
from resnet.architecture import Architecture
from resnet.common import console, files, tpu_detection
from resnet.common.errors import UserError, did_you_mean
from resnet.common.settings import Scope, Values
from resnet.resnet_params import AUGMENTATIONS, BUILT_IN_DATA, FAKE_DATA, SCHEMA, Params

_WARMUP = ("model_name", "inference_batch_sizes")
_EXPORT = (
    "export_formats",
    "export_moving_average",
    "export_to_tpu",
    "add_warmup_requests",
    "calibration_images",
    *_WARMUP,
)
_PROFILER = ("tpu_profile_duration", "keep_profiles_max", "profiler_service")
_FOR_INFERENCE_TOO = (
    *("resnet_checkpoint", "image_size", "eval_resize", "eval_crop_fraction", "eval_flip", "mean_rgb", "stddev_rgb"),
    "moving_average_decay",
)
_RANDOM_CROP = ("min_crop_area", "train_resize", "fast_jpeg_decode")
_DROPBLOCK = ("dropblock_keep_prob", "dropblock_size")
_EARLY_STOPPING = ("early_stopping_metric", "early_stopping_min_delta")


def refuse_unsupported(params: Params) -> None:
    """Refuses values that cannot work whatever the other settings are."""
    if not params.export_formats:
        raise UserError("export_formats is empty. Name one at least.")
    if not 0 < len(params.inference_batch_sizes) <= 1000:
        raise UserError("inference_batch_sizes needs from 1 to 1,000 sizes, which is TF Serving's limit.")
    if params.profiler_service:
        tpu_detection.endpoints(params.profiler_service)
    for text in params.head_layers:
        head.parse_layer(text)
    if 4 not in params.head_stages or len(set(params.head_stages)) < len(params.head_stages):
        raise UserError("head_stages must have 4, the last stage, and no stage twice.")
    if len(params.color_jitter) not in (0, 1, 3):
        raise UserError("color_jitter needs one value, or three: brightness, contrast and saturation.")


def refuse_conflicts(params: Params, given: Values) -> None:
    """Refuses settings that do not go together, once the model folder and the start weights have had their say."""
    if params.backbone == backbones.RESNET:
        if params.norm_act_layer != "bn_relu" and not params.pre_activation:
            raise UserError(f"norm_act_layer={params.norm_act_layer} needs --pre_activation.")
    elif min((params.image_size, *params.train_image_sizes)) < (least := backbones.find(params.backbone).least_size):
        raise UserError(f"{params.backbone} needs images of {least} px or more. Raise image_size or train_image_sizes.")
    if params.head_pooling == "flatten" and set(params.train_image_sizes) - {params.image_size}:
        raise UserError("head_pooling=flatten ties the network to one size, so it cannot go with train_image_sizes.")
    if params.enable_lars and given.get("optimizer", "lars") != "lars":
        raise UserError(f"enable_lars conflicts with optimizer={params.optimizer}. Drop one.")
    if params.trains and params.exports and params.export_moving_average and not params.moving_average_decay:
        raise UserError("export_moving_average needs a moving_average_decay above 0, such as 0.9999.")
    if params.quantization_aware or (params.trains and params.compresses):
        _refuse_impossible_compression(params)


def _refuse_impossible_compression(params: Params) -> None:
    if importlib.util.find_spec("tensorflow_model_optimization") is None:
        raise UserError('Compression needs tensorflow-model-optimization. Run: pip install ".[compression]"')
    shares_weights = params.prunes or params.weight_clusters
    for is_wrong, message in (
        (params.target_sparsity and params.prune_2_of_4, "prune_2_of_4 has its own sparsity. Drop target_sparsity."),
        (
            params.prunes and params.weight_clusters,
            "One run cannot both prune and cluster. Prune first, then cluster with that folder as --resnet_checkpoint: "
            "its zeros are kept.",
        ),
        (params.pruning_start >= params.pruning_end, "pruning_start must be below pruning_end."),
        (params.freeze != "none", "Compression changes every layer, so none can be frozen. Pass --freeze=none."),
        (
            shares_weights and params.moving_average_decay,
            "A moving average of the weights is neither sparse nor clustered. Pass --moving_average_decay=0.",
        ),
        (
            params.target_sparsity and params.early_stopping_patience,
            "Early stopping could end the run short of target_sparsity. Pass --early_stopping_patience=null.",
        ),
    ):
        if is_wrong and params.trains:
            raise UserError(message)


def check_command(params: Params) -> None:
    """The checks that need neither TensorFlow nor the model folder."""
    refuse_unsupported(params)
    if params.trains and not params.model_dir:
        raise UserError("Training needs --model_dir, a folder for checkpoints and results.")
    if not (params.model_dir or params.resnet_checkpoint):
        raise UserError(f"--mode={params.mode} needs --model_dir, or --resnet_checkpoint to use weights as they are.")
    if params.exports:
        exports.require_packages(params.export_formats, to_write=True)
    if params.mode == "predict" and params.predict_embeddings and not params.model_dir:
        raise UserError("predict_embeddings needs --model_dir, a folder for embeddings.npy.")
    if params.mode == "export" and not params.export_dir:
        raise UserError("--mode=export needs --export_dir.")
    if params.checkpoint not in ("latest", "best") and not params.checkpoint.isdecimal():
        raise UserError(f"checkpoint must be latest, best or a step number, not {params.checkpoint!r}.")
    if params.mode == "predict" and params.predict_input:
        require_path("predict_input", params.predict_input)
    elif needs_data(params) and params.data_dir and not files.is_remote(params.data_dir):
        check_data_dir(params)


def needs_data(params: Params) -> bool:
    predicts_a_split = params.mode == "predict" and not params.predict_input
    return params.trains or params.mode == "eval" or predicts_a_split or params.calibrates


def require_path(setting: str, path: str, also_known: Sequence[str] = ()) -> None:
    if not (files.exists(path) or (files.is_pattern(path) and files.glob(path))):
        hint = did_you_mean(files.basename(path), [*files.list_dir(files.dirname(path)), *also_known])
        raise UserError(f"{setting} {path} {'matches no file' if files.is_pattern(path) else 'does not exist'}.{hint}")


def check_data_dir(params: Params) -> None:
    if params.calibrates and (params.data_dir in FAKE_DATA or not (params.data_dir or params.trains)):
        raise UserError("litert_int8 is calibrated on real images. Give some as --data_dir.")
    if not params.data_dir:
        needed = "--predict_input or --data_dir" if params.mode == "predict" else "--data_dir"
        raise UserError(f"--mode={params.mode} needs {needed}. To try the trainer out, pass --data_dir=demo.")
    if params.data_dir not in BUILT_IN_DATA:
        require_path("data_dir", params.data_dir, BUILT_IN_DATA)


def _for_other_modes(params: Params) -> Iterator[str]:
    if not params.trains:
        recipe = (name for name, field in SCHEMA.fields.items() if field.rules.scope is Scope.RECIPE)
        yield from (name for name in recipe if name not in (*_FOR_INFERENCE_TOO, "input_pipeline"))
        yield from (
            "iterations_per_loop",
            "skip_host_call",
            "num_train_images",
            "grad_accum_steps",
            "use_async_checkpointing",
            *("preview", "profile_every_n_steps", "profile_every_n_secs", *_PROFILER),
        )
    if not needs_data(params):
        yield from (
            name for name, field in SCHEMA.fields.items() if field.rules.scope is Scope.DATA and name != "label_offset"
        )
    if params.mode not in ("eval", "train", "train_and_eval"):
        yield from ("input_pipeline", "use_cache", "cache_memory_mb")
    for applies, names in (
        (params.evaluates, ("eval_split", "num_eval_images")),
        (
            params.mode != "export",
            (
                "eval_batch_size",
                "num_parallel_calls",
                "precision",
                "data_format",
                "tpu",
                "jit_compile",
                "tuned_cpu_kernels",
            ),
        ),
        (params.exports, ("export_dir", *_EXPORT)),
        (params.exports or not params.trains, ("checkpoint",)),
        (params.mode == "train", ("eval_after_training",)),
        (params.mode == "eval", ("eval_timeout",)),
        (params.mode == "train_and_eval", ("steps_per_eval", "early_stopping_patience", *_EARLY_STOPPING)),
        (
            params.mode == "predict",
            ("predict_input", "predict_top_k", "predict_batch_size", "num_test_images", "predict_embeddings"),
        ),
    ):
        yield from () if applies else names


def _without_effect(params: Params, unused_by_data: Sequence[str]) -> Iterator[tuple[Sequence[str], str]]:
    yield ("eval_master",), "here, as in tensorflow/tpu"
    if params.trains and not params.exports:
        yield (*_EXPORT, "checkpoint"), "without export_dir"
    yield list(_for_other_modes(params)), f"with --mode={params.mode}"
    if "saved_model" not in params.export_formats:
        yield ("export_to_tpu", "add_warmup_requests", *_WARMUP), "without saved_model in export_formats"
    if not params.add_warmup_requests:
        yield _WARMUP, "without add_warmup_requests"
    if not params.calibrates:
        yield ("calibration_images",), "without litert_int8 in export_formats"
    if not params.target_sparsity:
        yield ("pruning_start", "pruning_end", "pruning_frequency"), "without target_sparsity"
    if not params.profiles:
        yield _PROFILER, "without profile_every_n_steps or profile_every_n_secs"
    yield unused_by_data, "on this data"
    if params.data_dir in FAKE_DATA:
        yield [name for name in AUGMENTATIONS if name != "train_image_sizes"], "on fake data"
    if params.backbone != backbones.RESNET:
        shape = (field.name for field in dataclasses.fields(Architecture))
        yield (*shape, "drop_connect_rate", "dropblock_groups", *_DROPBLOCK), f"with backbone={params.backbone}"
        lacks_batch_norm = backbones.find(params.backbone).lacks_batch_norm
    else:
        lacks_batch_norm = params.norm_act_layer == "evonorm_s0"
    if lacks_batch_norm and "batch_norm" not in params.head_layers:
        yield ("bn_momentum", "sync_batch_norm", "bn_refresh_batches"), "on a network without batch norm"
    if params.optimizer == "lars":
        yield ("base_learning_rate",), "with LARS, whose peak rate is poly_rate"
    else:
        yield ("poly_rate",), "without enable_lars"
    if params.lr_schedule != "exponential":
        yield (
            ("lr_decay_per_epoch", *["hold_epochs"] * (params.lr_schedule == "step")),
            f"with lr_schedule={params.lr_schedule}",
        )
    if params.warmup_epochs == 0:
        yield ("start_learning_rate",), "without a warm-up"
    if params.train_epochs is None:
        yield ("min_train_steps",), "with train_steps"
    if params.loss != "binary_cross_entropy":
        yield ("bce_target_threshold",), "without loss=binary_cross_entropy"
    if not params.early_stopping_patience:
        yield _EARLY_STOPPING, "without early_stopping_patience"
    if not params.dropblock_groups:
        yield _DROPBLOCK, "without dropblock_groups"
    if params.augment_name in (None, "autoaugment"):
        yield ("randaug_magnitude", "randaug_num_layers"), "without augment_name=randaugment"
    if params.freeze == "backbone" and params.unfreeze_epoch is None:
        inner = ("backbone_lr_factor", "layer_lr_decay", "drop_connect_rate", "dropblock_groups", *_DROPBLOCK)
        yield inner, "with freeze=backbone"
    if params.freeze == "stage3" and params.unfreeze_epoch is None:
        yield ("layer_lr_decay",), "with freeze=stage3"
    if not params.use_tpu:
        yield ("tpu_zone", "gcp_project"), "without a TPU"
    if params.freeze == "none":
        yield ("unfreeze_epoch", "augment_while_frozen"), "with freeze=none"
    elif not params.augment_while_frozen and params.unfreeze_epoch is None:
        names = ("random_crop", "random_flip", *_RANDOM_CROP, *AUGMENTATIONS)
        yield names, "while layers are frozen, unless --augment_while_frozen"
    if not params.random_crop:
        yield _RANDOM_CROP, "without random_crop"
    if params.input_pipeline == "basic":
        yield ("train_resize", "fast_jpeg_decode", "num_parallel_calls"), "with input_pipeline=basic"
    if not params.use_cache:
        yield ("cache_memory_mb",), "without use_cache"


def notice_without_effect(given: Values, params: Params, unused_by_data: Sequence[str]) -> None:
    fields = SCHEMA.fields
    meant = [
        name
        for name, value in given.items()
        if value is not None and (fields[name].rules.auto or value != fields[name].default)
    ]
    for names, reason in _without_effect(params, unused_by_data):
        if found := [name for name in meant if name in names]:
            console.notice(f"{', '.join(found)} {'has' if len(found) == 1 else 'have'} no effect {reason}.")
            meant = [name for name in meant if name not in found]
