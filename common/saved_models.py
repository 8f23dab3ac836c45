"""Writes SavedModels as numbered versions that appear whole, since a server loads one as soon as it sees it."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from resnet.common import files, runtime


def _next_version(export_dir: str) -> str:
    versions = [int(name) for name in files.list_dir(export_dir) if name.isdecimal()]
    return files.join(export_dir, str(max(versions, default=0) + 1))


def _upload(folder: str, target: str) -> None:
    """A bucket cannot rename a folder. saved_model.pb goes last: nothing loads a version without it."""
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
    for path in sorted(paths, key=lambda path: os.path.basename(path) == "saved_model.pb"):
        files.copy(path, files.join(target, *os.path.relpath(path, folder).split(os.sep)))


def write_version(
    export_dir: str, variables: Sequence[tf.Variable], signatures: Mapping[str, Any], extra_assets: Mapping[str, str]
) -> str:
    root = tf.Module()
    root.weights = list(variables)
    remote = files.is_remote(export_dir)
    files.make_dirs(export_dir)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=None if remote else export_dir) as staging:
        folder = os.path.join(staging, "model")
        options = tf.saved_model.SaveOptions(experimental_io_device=runtime.local_cpu())
        with files.as_os_errors(export_dir):
            tf.saved_model.save(root, folder, signatures=dict(signatures), options=options)
        os.makedirs(os.path.join(folder, "assets.extra"))
        for name, text in extra_assets.items():
            files.write_text(os.path.join(folder, "assets.extra", name), text)
        target = _next_version(export_dir)
        if remote:
            _upload(folder, target)
        else:
            os.rename(folder, target)
    return target
