"""Converts an image folder into the user's cache once, and again when the folder changes."""

import hashlib
import os

import filelock

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets import built_in, conversion, layouts
from resnet.datasets.manifest import Manifest
from resnet.datasets.splitting import SplitRule
from resnet.settings.params import Params

_LEAST_SHORT_SIDE = 384


def _usable(folder: str, fingerprint: str) -> Manifest | None:
    stamp = os.path.join(folder, "fingerprint")
    try:
        return conversion.whole_manifest(folder) if files.read_bytes(stamp).decode() == fingerprint else None
    except (OSError, UserError):
        return None


def converted(params: Params) -> tuple[str, Manifest, tuple[str, ...]]:
    """The folder of records, its manifest, and the settings of the split that the images had no use for."""
    try:
        files.require_writable(files.cache_dir("records"), "the cache")
    except UserError as error:
        raise UserError(f"{error}. Set RESNET_CACHE_DIR to a folder that takes files.") from None
    root = built_in.folder(params.data_dir) if params.data_dir in built_in.SETS else params.data_dir
    rule = SplitRule(params.validation_split, params.test_split, params.split_seed)
    listing = layouts.list_images(root, rule)
    # Only training images are shrunk: evaluation must see the bytes that predict and the export will see.
    short_side = max(_LEAST_SHORT_SIDE, params.largest_image_size * 3 // 2)
    options = conversion.Options(params.split_seed, short_side, shrunk_splits=("train",))
    key = hashlib.sha256(ascii((root, rule, short_side)).encode()).hexdigest()[:24]
    folder, fingerprint = files.cache_dir("records", key), conversion.fingerprint(listing, options, times=True)
    with filelock.FileLock(f"{folder}.lock"):
        result = _usable(folder, fingerprint)
        if result is None:
            reason = "has changed; converting it again" if os.path.isdir(folder) else "is converted once"
            console.info(f"{params.data_dir} {reason}, into {folder}.")
            files.remove(os.path.join(folder, "fingerprint"))
            result = conversion.convert(listing, folder, options)
            files.write_text(os.path.join(folder, "fingerprint"), fingerprint)
        elif result.skipped:
            console.warning(f"{len(result.skipped):,} bad images are left out; {folder}/manifest.json lists them.")
    return folder, result, listing.unused_settings
