"""Refuses commands that cannot work, and says which of the user's settings have no effect."""

from collections.abc import Iterator, Sequence

from resnet.architecture import BLOCKS_PER_STAGE
from resnet.common import console, files
from resnet.common.errors import UserError, did_you_mean
from resnet.common.settings import Scope, Values
from resnet.resnet_params import BUILT_IN_DATA, SCHEMA, Params

# Going on without one of these would train or export something other than what was asked for.
_UNSUPPORTED = (
    *("use_resnetd_stem", "resnetd_shortcut", "replace_stem_max_pool", "se_ratio", "enable_lars", "dropblock_groups"),
    *("augment_name", "drop_connect_rate", "dropout_rate", "moving_average_decay", "export_moving_average"),
)
_NOT_BUILT = (
    *("export_to_tpu", "add_warmup_requests", "model_name", "inference_batch_sizes"),
    *("profile_every_n_steps", "tpu_profile_duration"),
)
_FOR_INFERENCE_TOO = ("resnet_checkpoint", "image_size", "eval_resize", "eval_crop_fraction", "mean_rgb", "stddev_rgb")
_RANDOM_CROP = ("min_crop_area", "train_resize", "fast_jpeg_decode")


def refuse_unsupported(params: Params) -> None:
    names = [name for name in _UNSUPPORTED if getattr(params, name)]
    names += [f"export_formats={name}" for name in params.export_formats if name != "saved_model"]
    if params.resnet_depth not in BLOCKS_PER_STAGE:
        names.append(f"resnet_depth={params.resnet_depth}")
    if params.norm_act_layer != "bn_relu":
        names.append(f"norm_act_layer={params.norm_act_layer}")
    if names:
        raise UserError(
            f"This release does not support {', '.join(names)}. Unset them, as in --{names[0].split('=')[0]}=null."
        )


def check_command(params: Params) -> None:
    """The checks that need neither TensorFlow nor the model folder."""
    refuse_unsupported(params)
    if params.trains and not params.model_dir:
        raise UserError("Training needs --model_dir, a folder for checkpoints and results.")
    if not (params.model_dir or params.resnet_checkpoint):
        raise UserError(f"--mode={params.mode} needs --model_dir, or --resnet_checkpoint to use weights as they are.")
    if params.mode == "export" and not params.export_dir:
        raise UserError("--mode=export needs --export_dir.")
    if params.checkpoint not in ("latest", "best") and not params.checkpoint.isdecimal():
        raise UserError(f"checkpoint must be latest, best or a step number, not {params.checkpoint!r}.")
    if params.mode == "predict" and params.predict_input:
        require_path("predict_input", params.predict_input)
    elif needs_data(params) and params.data_dir and not files.is_remote(params.data_dir):
        check_data_dir(params)


def needs_data(params: Params) -> bool:
    return params.trains or params.mode == "eval" or (params.mode == "predict" and not params.predict_input)


def require_path(setting: str, path: str, also_known: Sequence[str] = ()) -> None:
    if not (files.exists(path) or (files.is_pattern(path) and files.glob(path))):
        hint = did_you_mean(files.basename(path), [*files.list_dir(files.dirname(path)), *also_known])
        raise UserError(f"{setting} {path} {'matches no file' if files.is_pattern(path) else 'does not exist'}.{hint}")


def check_data_dir(params: Params) -> None:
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
            ("eval_batch_size", "num_parallel_calls", "precision", "data_format", "tpu", "jit_compile"),
        ),
        (params.exports, ("export_dir", "export_formats")),
        (params.exports or not params.trains, ("checkpoint",)),
        (params.mode == "train", ("eval_after_training",)),
        (params.mode == "eval", ("eval_timeout",)),
        (params.mode == "train_and_eval", ("steps_per_eval",)),
        (params.mode == "predict", ("predict_input", "predict_top_k", "predict_batch_size", "num_test_images")),
    ):
        yield from () if applies else names


def _without_effect(params: Params, unused_by_data: Sequence[str]) -> Iterator[tuple[Sequence[str], str]]:
    yield _NOT_BUILT, "in this release"
    yield ("eval_master",), "here, as in tensorflow/tpu"
    yield list(_for_other_modes(params)), f"with --mode={params.mode}"
    yield unused_by_data, "on this data"
    yield ("poly_rate",), "without enable_lars"
    yield ("dropblock_keep_prob", "dropblock_size"), "without dropblock_groups"
    yield ("randaug_magnitude", "randaug_num_layers"), "without augment_name"
    if not params.use_tpu:
        yield ("tpu_zone", "gcp_project"), "without a TPU"
    if params.freeze == "none":
        yield ("unfreeze_epoch", "augment_while_frozen"), "with freeze=none"
    elif not params.augment_while_frozen and params.unfreeze_epoch is None:
        yield ("random_crop", "random_flip", *_RANDOM_CROP), "while layers are frozen, unless --augment_while_frozen"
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
