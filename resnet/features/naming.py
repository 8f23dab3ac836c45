"""The cache's name for an image's features: all that they depend on."""

import dataclasses
import hashlib
import zlib

import numpy as np

from resnet.catalog.head import is_head_variable
from resnet.common.storage.checkpoints import Arrays
from resnet.features import cache
from resnet.pipeline import preprocessing
from resnet.settings.params import Params


def digest(encoded: bytes) -> bytes:
    """Returns what stands for an image's content."""
    return hashlib.sha256(encoded).digest()


class Naming:
    """For the pooled features of the network that `params` describe, with these weights."""

    def __init__(self, params: Params, arrays: Arrays) -> None:
        checksum = 0
        for name in sorted(arrays):
            if not is_head_variable(name):
                checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
        view = preprocessing.described(dataclasses.replace(params, eval_flip=False))
        self._network = ascii((checksum, params.backbone_shape, view, params.head_stages, params.head_pooling))
        self._precision = params.precision

    def key(self, image_digest: bytes, int8: bool = False, is_mirrored: bool = False) -> bytes:
        precision = "int8" if int8 else self._precision
        return cache.key(f"{self._network} {precision} mirrored={is_mirrored}", image_digest)
