"""Converts an image folder into the user's cache. A changed folder gets a new entry: none is ever rewritten."""

import contextlib
import dataclasses
import hashlib
import os
import time
import uuid
import zlib

import filelock

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets.convert import conversion
from resnet.datasets.folders import built_in, corrections, listing
from resnet.datasets.folders.listing import Listing
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits import grouping
from resnet.datasets.splits.splitting import SplitRule
from resnet.datasets.tfrecords import manifest
from resnet.datasets.tfrecords.manifest import Manifest
from resnet.settings.params import SettingValues

_LEAST_SHORT_SIDE = 384
_DAYS_KEPT_UNUSED = 30
_SEAL, _USERS = "seal", "users"
_held: dict[str, filelock.BaseFileLock] = {}  # The entries that this process may read, for as long as it lives.


def _checksum(folder: str) -> str:
    return str(zlib.crc32(files.read_bytes(os.path.join(folder, manifest.FILE_NAME))))


def _usable(folder: str) -> Manifest | None:
    try:
        is_sealed = files.read_bytes(os.path.join(folder, _SEAL)) == _checksum(folder).encode()
        return conversion.whole_manifest(folder) if is_sealed else None
    except (OSError, UserError):
        return None


def discard(path: str) -> bool:
    """If the damaged file is in the cache, has its entry converted again at the next use."""
    if is_ours := files.dirname(files.dirname(path)) == files.cache_dir("records"):
        files.remove(os.path.join(files.dirname(path), _SEAL))
    return is_ours


def _hold(folder: str) -> None:
    files.make_dirs(os.path.join(folder, _USERS))
    os.utime(folder)
    if folder not in _held or not os.path.exists(_held[folder].lock_file):
        _held[folder] = filelock.FileLock(os.path.join(folder, _USERS, uuid.uuid4().hex), thread_local=False)
        _held[folder].acquire()


def _is_in_use(folder: str) -> bool:
    """A user's lock dies with it. Those of the dead are removed."""
    for name in files.list_dir(users := os.path.join(folder, _USERS)):
        try:
            with filelock.FileLock(os.path.join(users, name), timeout=0):
                files.remove(os.path.join(users, name))
        except filelock.Timeout:
            return True
    return False


def _lock(entry: str, timeout: float = -1) -> filelock.BaseFileLock:
    return filelock.FileLock(files.cache_dir("records", f"{entry.partition('-')[0]}.lock"), timeout=timeout)


def _remove_the_unused(current: str) -> None:
    """Entries of the same folder's earlier states go at once, and any other after a month."""
    for kind in ("records", "scans"):
        for name in (name for name in files.list_dir(files.cache_dir(kind)) if not name.endswith(".lock")):
            path, is_earlier = (
                files.cache_dir(kind, name),
                name != current and name.startswith(current.partition("-")[0]),
            )
            with contextlib.suppress(OSError):  # A lock that is taken, too.
                if is_earlier or time.time() - os.path.getmtime(path) > _DAYS_KEPT_UNUSED * 86400:
                    with _lock(name, timeout=0) if kind == "records" else contextlib.nullcontext():
                        _is_in_use(path) or files.remove(path)  # type: ignore[func-returns-value]


def converted(params: SettingValues) -> tuple[str, Manifest, Listing]:
    root = built_in.folder(params.data_dir) if params.data_dir in built_in.SETS else params.data_dir
    folds, hints = params.num_folds or 0, params.as_a(Hints)
    rule = SplitRule(0 if folds else params.validation_split, params.test_split, params.split_seed, folds)
    # Outside training, the model's classes decide what is right.
    lenient = dataclasses.replace(hints, allow_odd_classes=hints.allow_odd_classes or not params.learns_classes)
    found = dataclasses.replace(listing.list_images(root, rule, lenient), hints=hints)
    found = corrections.read(params.corrections, found) if params.corrections else found
    return *of_listing(found, params.data_dir, params), found


def of_listing(found: Listing, name: str, params: SettingValues) -> tuple[str, Manifest]:
    """The cache's entry, and its manifest."""
    try:
        files.require_writable(files.cache_dir("records"), "the cache")
    except UserError as error:
        raise UserError(f"{error}. Set RESNET_CACHE_DIR to a folder that takes files.") from None
    # Only training images are shrunk: evaluation must see the bytes that predict and the export will see.
    short_side = max(_LEAST_SHORT_SIDE, params.largest_image_size * 3 // 2)
    shrunk = ("train", *(f"{grouping.FOLD}{number + 1}" for number in range(found.rule.folds)))
    options = conversion.Options(params.split_seed, short_side, shrunk_splits=shrunk)
    source = hashlib.sha256(
        ascii((name, found.rule, found.hints, short_side, found.made, bool(found.corrections))).encode()
    ).hexdigest()[:24]
    entry = f"{source}-{conversion.fingerprint(found, options, times=True)[:16]}"
    with _lock(entry):
        folder, others = files.cache_dir("records", entry), files.list_dir(files.cache_dir("records"))
        is_changed = any(other.startswith(f"{source}-") and other != entry for other in others)
        _is_in_use(folder)
        _hold(folder)
        if (result := _usable(folder)) is None:
            reason = "has changed; converting it again" if is_changed else "is converted once"
            console.info(f"{name} {reason}, into {folder}.")
            result = conversion.convert(found, folder, options)
            files.write_text(os.path.join(folder, _SEAL), _checksum(folder))
        elif result.skipped:
            console.warning(f"{len(result.skipped):,} bad images are left out; {folder}/manifest.json lists them.")
    _remove_the_unused(entry)
    return folder, result
