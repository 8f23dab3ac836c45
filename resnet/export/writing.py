"""Writes the next numbered version, with every format asked for."""

import contextlib
import dataclasses
import functools
import json
import os
import pkgutil
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.engines.tf_distribute import TensorFlowEngine
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import RunConfig
from resnet.common.storage import checkpoints, files, text_files, versions
from resnet.common.storage.checkpoints import Arrays
from resnet.datasets.discovery import DataSet
from resnet.datasets.labels.hints import Hints
from resnet.datasets.tfrecords import records
from resnet.export import checks
from resnet.export.source import ExportSource
from resnet.inference import exports
from resnet.inference.formats import FORMATS, SAVED_MODEL, WRITTEN
from resnet.pipeline import data_order, preprocessing
from resnet.pipeline.features import IMAGES
from resnet.settings.params import Export, Params
from resnet.settings.resolution import Settings
from resnet.tasks.kinds import Tags
from resnet.training.model_fn import Classifier

_CHECKED_IMAGES = 4
_SPLIT_RULE: tuple[str, ...] = (
    "validation_split",
    "test_split",
    "split_seed",
    "label_offset",
    "image_key",
    "label_key",
    "num_folds",
    "fold",
    "corrections",
)
_SPLIT_RULE += tuple(field.name for field in dataclasses.fields(Hints))


def _checksum(params: Params, arrays: Arrays) -> int:
    """Of the weights, and of the settings that say how they are exported."""
    own = [
        getattr(params, field.name)
        for field in dataclasses.fields(Export)
        if field.name not in ("export_dir", "export_formats")
    ]
    return functools.reduce(
        lambda value, name: zlib.crc32(arrays[name].tobytes(), value), sorted(arrays), zlib.crc32(ascii(own).encode())
    )


def _already_at(settings: Settings, arrays: Arrays, step: int) -> str:
    """The newest version, if exporting would only repeat it. One that has no checksum is known by its step."""
    params = settings.params
    _, found = next(exports.newest_first(params.export_dir), ("", {}))
    highest = files.join(params.export_dir, str(max(exports.versions(params.export_dir), default=1)))
    folder = next(iter(found.values())).folder if found else highest  # That may have only what we cannot run.
    if not all(files.exists(files.join(folder, WRITTEN[one].file)) for one in params.export_formats):
        return ""
    with contextlib.suppress(OSError, UserError):
        there = text_files.read_json(files.join(folder, exports.DESCRIPTION), exports.FORMAT_VERSION, dict)
        ours = json.loads(_description(settings, step, arrays))
        is_alike = all(there.get(key, ours[key]) == ours[key] for key in ours if key not in ("data", "architecture"))
        return folder * (is_alike and there.get("known_from") == ours.get("known_from"))
    return ""


def _description(settings: Settings, step: int, arrays: Arrays) -> str:
    params = settings.params
    content = {
        "format_version": exports.FORMAT_VERSION,
        "global_step": step,
        "checksum": _checksum(params, arrays),
        "backbone": params.backbone,
        "architecture": dataclasses.asdict(params.own_shape) if params.own_shape else {},
        "head": dataclasses.asdict(params.head),
        "class_names": params.class_names,
        "preprocessing": preprocessing.described(params),
        "data": {name: getattr(params, name) for name in _SPLIT_RULE if name in (*settings.given, "split_version")},
    }
    if isinstance(task := params.task, Tags):
        content |= {"multi_label": True, "thresholds": task.cutoffs(params.num_label_classes)}
    content |= {"folds": params.learnt.folds} if params.learnt.folds else {}
    content |= {"temperature": params.learnt.temperature} if params.learnt.temperature != 1 else {}
    content |= {"known_from": params.learnt.familiarity.threshold} if params.learnt.familiarity else {}
    return json.dumps(content, indent=1) + "\n"


def _chosen_weights(params: Params, arrays: Arrays) -> Arrays:
    if checkpoints.has_averages(arrays) and not params.export_moving_average:
        console.notice("Eval and predict use the weights' moving average. To export it, pass --export_moving_average.")
    return checkpoints.model_weights(arrays, params.export_moving_average)


def plain(params: Params) -> Params:
    """Float32 and channels_last with stock operations, so that it runs anywhere."""
    params = dataclasses.replace(params, precision="float32", data_format="channels_last", tuned_cpu_kernels=False)
    return dataclasses.replace(params, mode="export", freeze="none", quantization_aware=False, sync_batch_norm=False)


def _calibration_images(data: DataSet, params: Params) -> Iterator[bytes]:
    """Shuffled as for training, in case the records are in the order of their classes."""
    split = data.splits.get("train") or next(iter(data.splits.values()))
    shuffled = records.one_by_one(lambda: data_order.first_epoch(split, params.seed).take(params.calibration_images))
    return (split.keys.parse(record)[0] for record in shuffled)


def _crops(images: Any, params: Params) -> np.ndarray:
    prepare = tf.function(lambda image: preprocessing.for_serving(image, params), autograph=False)
    return np.stack([prepare(tf.constant(image)) for image in images])


def _named(code: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{code}")


def precheck(params: Params) -> None:
    """Refuses a network that one of the formats cannot hold. It needs no weights, so it can come before training."""
    for code in filter(None, (WRITTEN[name].precheck for name in params.export_formats)):
        with runtime.on_this_cpu():
            _named(code)(ExportSource(own := plain(params), Classifier(own).network))


def _write(folder: str, params: Params, data: DataSet | None, classifier: Classifier, description: str) -> None:
    calibration = list(_calibration_images(data, params)) if data and params.exports_int8 else []
    images = calibration[: 4 * _CHECKED_IMAGES] or checks.drawn_images(params.largest_image_size, _CHECKED_IMAGES)
    crops = _crops(calibration or images, params)
    outputs = classifier.with_embeddings({IMAGES: crops[: len(images)]}).numpy()
    reference = checks.Reference(images, crops[: len(images)], *np.split(outputs, [len(params.class_names)], 1))
    files.write_text(os.path.join(folder, exports.DESCRIPTION), description)

    @functools.cache
    def source(int8: bool) -> ExportSource:
        return ExportSource(params, classifier.network, crops, description, int8)

    for name, one in {name: WRITTEN[name] for name in params.export_formats}.items():
        try:
            if one.precheck:
                _named(one.precheck)(source(one.is_int8))
            _named(one.writer)(os.path.join(folder, one.file), source(one.is_int8), **one.options)
        except (UserError, OSError):
            raise
        except Exception as error:  # The converters' errors have no common base.
            cause = " ".join(str(error).split())[:400]
            raise UserError(f"The network could not be written as {name}, so nothing was exported: {cause}") from None
        if name in FORMATS:
            checks.check(name, exports.in_version(folder)[name], reference, params.learnt.familiarity)


def export(settings: Settings, data: DataSet | None, arrays: Arrays, step: int, unless_there: bool = False) -> str:
    """Builds the network anew on this CPU, whatever the run's devices. Returns the version's path."""
    if unless_there and (path := _already_at(settings, arrays, step)):
        console.info(f"{path} already has these weights, of step {step:,}.")
        return path
    params = plain(settings.params)
    classifier, export_dir, formats = Classifier(params), params.export_dir, dict.fromkeys(params.export_formats)
    if "saved_model" not in formats and any("saved_model" in found for _, found in exports.newest_first(export_dir)):
        console.warning(f"TF Serving takes the highest version in {export_dir}, and this one has no saved_model.")
    with runtime.on_this_cpu(), versions.NextVersion(export_dir, (exports.DESCRIPTION, SAVED_MODEL.file)) as version:
        estimator = Executor(classifier.model_fn, RunConfig(1, 1), TensorFlowEngine())
        estimator.load_weights(_chosen_weights(params, arrays))
        _write(version.staging, params, data, classifier, _description(settings, step, arrays))
    console.info(f"Exported step {step:,} to {version.path}, as {', '.join(formats)}.")
    return version.path
