"""Finds the weights that `resnet_checkpoint` names."""

import logging
import os
import re

from resnet.catalog import backbones
from resnet.catalog.pretrained import PretrainedWeights
from resnet.catalog.sizes import Size
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.storage import checkpoints, files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.settings import model_folder
from resnet.settings.params import SCHEMA, Given
from resnet.settings.traits import Trait
from resnet.tasks import thresholds
from resnet.weights import keras, tf1, torch

_HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)")
_OUR_CHECKPOINT = re.compile(r"model\.ckpt-(\d+)(\.safetensors|\.json)?")
_HUB_FILES = ("model.safetensors", "config.json", "preprocessor_config.json")
_PREPROCESSING = SCHEMA.having(Trait.PREPROCESSING)


def _from_model_folder(folder: str, name: str) -> PretrainedWeights:
    saved, checkpoint = model_folder.read(folder), CheckpointFolder(folder).load_named(name)
    if model_folder.folds_in(saved):
        raise UserError(
            f"resnet_checkpoint {folder} holds several folds. Give one, as in {files.join(folder, 'fold-1')}."
        )
    if saved is None or checkpoint is None:
        raise UserError(f"resnet_checkpoint {folder} lacks a checkpoint or its {model_folder.FILE_NAME}.")
    params = SCHEMA.build(saved.in_force)
    preprocessing = {name: getattr(params, name) for name in _PREPROCESSING if getattr(params, name) is not None}
    return PretrainedWeights(
        f"{folder} (step {checkpoint.step})",
        params.own_shape,
        preprocessing,
        checkpoints.model_weights(checkpoint.arrays, averaged=True),
        params.class_names,
        backbones.canonical(params.backbone),
        params.head,
        is_average=checkpoints.has_averages(checkpoint.arrays),
        task=params.task.with_thresholds(thresholds.read(folder, checkpoint.step)),
        folder=folder,
    )


def _from_keras(name: str, params: Given, image_size: Size | None) -> PretrainedWeights:
    if params.own_shape or backbones.is_registered(params.backbone):
        raise UserError(
            f"resnet_checkpoint {name} means Keras's weights, so --backbone must name their model, as in "
            "--backbone=Xception. For our ResNets, give a hub name such as timm/resnet50.a1_in1k."
        )
    if name != keras.DOWNLOAD and not files.exists(files.absolute(name)):
        raise UserError(f"resnet_checkpoint {name} does not exist.")
    return keras.read(name, params.backbone, image_size, params.learns_classes)


def _download(name: str) -> str:
    """Returns the local safetensors file of a hub model, without the network if it is cached."""
    import huggingface_hub  # Slow to import, and seldom needed.

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    cached = [huggingface_hub.try_to_load_from_cache(name, file) for file in _HUB_FILES[:2]]
    if isinstance(cached[0], str) and cached[1] is not None:
        return cached[0]
    console.info(f"Downloading {name} from the Hugging Face hub.")
    try:
        path = huggingface_hub.hf_hub_download(name, _HUB_FILES[0])
        for file in _HUB_FILES[1 : 2 if name.startswith("timm/") else 3]:
            try:
                huggingface_hub.hf_hub_download(name, file)
            except huggingface_hub.errors.EntryNotFoundError as error:
                if isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):
                    raise  # The hub was not reached, so the file may exist.
    except Exception as error:  # The hub's client and its HTTP library have no common base for their errors.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"resnet_checkpoint {name} is not a path here, and the hub gave no {_HUB_FILES[0]} for it: {reason}"
        ) from None
    return str(path)


def load(name: str, checkpoint: str = "latest", given: Values | None = None) -> PretrainedWeights:
    """`checkpoint` chooses among those of one of our model folders. Keras's files need the `given` settings."""
    path, given = files.absolute(name), given or {}
    params = Given(given)
    # A folder of that name may be the data, so it counts only where Keras's download cannot be meant.
    is_download = name == keras.DOWNLOAD and (not params.is_resnet or not files.exists(path))
    if is_download or name.lower().endswith(keras.EXTENSIONS):
        return _from_keras(name, params, given.get("image_size"))
    ours = _OUR_CHECKPOINT.fullmatch(files.basename(path))
    if ours and int(ours.group(1)) in CheckpointFolder(files.dirname(path)).steps():
        return _from_model_folder(files.dirname(path), ours.group(1))
    if prefix := tf1.find_prefix(path):
        return tf1.read(prefix)
    if files.is_dir(path):
        if files.exists(files.join(path, model_folder.FILE_NAME)):
            return _from_model_folder(path, checkpoint)
        if files.exists(files.join(path, _HUB_FILES[0])):
            return torch.read(files.join(path, _HUB_FILES[0]), name)
        raise UserError(
            f"resnet_checkpoint {name} is not a model folder, and has no TF1 checkpoint or {_HUB_FILES[0]}."
        )
    if files.exists(path):
        return torch.read(path, name)
    hub = _HUB_NAME.fullmatch(name)
    looks_local = name.endswith((".safetensors", ".pth", ".bin")) or "ckpt" in os.path.basename(name)
    if hub is None or looks_local:
        raise UserError(f"resnet_checkpoint {name} does not exist. A hub name looks like timm/resnet50.a1_in1k.")
    return torch.read(_download(hub.group(1)), name)
