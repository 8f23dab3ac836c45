"""Copies a converted data set to a bucket, carrying on where an interrupted copy stopped."""

from resnet.common.base import console, parallel
from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files
from resnet.datasets.convert import conversion
from resnet.datasets.tfrecords import manifest
from resnet.datasets.tfrecords.manifest import Manifest, ShardEntry

_PLAN = "upload.json"  # Which set an unfinished upload belongs to: a shard's name and size alone do not say.
_PLAN_VERSION = 1
_UPLOADS_AT_ONCE = 4


def check_target(target: str, overwrite: bool, source: str) -> None:
    """Refuses, before any conversion, a target that takes no files or holds another data set."""
    files.require_writable(target, "--gcs_output_path")
    names = files.list_dir(target)
    has_shards = any(map(conversion.SHARD_NAME.fullmatch, names))
    if overwrite or manifest.INCOMPLETE in names or not has_shards:
        return
    existing = manifest.read(target)
    if existing is None or existing.source != source:
        raise UserError(f"{target} holds another data set. Choose another path, or pass --overwrite.")


def upload(folder: str, result: Manifest, target: str) -> None:
    if conversion.whole_manifest(target) == result:
        console.info(f"{target} already holds this data set.")
        return
    shards = result.shards
    checksums = {shard.name: shard.crc32 for shard in shards}
    plan_path = files.join(target, _PLAN)
    earlier_checksums = {}
    if files.exists(plan_path):
        earlier_checksums = text_files.read_json(plan_path, _PLAN_VERSION, dict)["crc32"]

    def send(shard: ShardEntry) -> None:
        path = files.join(target, shard.name)
        if files.size_if_there(path) != shard.bytes:
            files.copy(files.join(folder, shard.name), path)

    with conversion.publishing(target, result):
        for name in files.list_dir(target):
            if name in checksums and earlier_checksums.get(name) != checksums[name]:
                files.remove(files.join(target, name))
        text_files.write_json(plan_path, _PLAN_VERSION, {"crc32": checksums})
        digests = files.join(folder, manifest.DIGESTS)
        if files.exists(digests):
            files.copy(digests, files.join(target, manifest.DIGESTS))
        with console.Progress("Uploading", len(shards), "shards") as progress:
            for _ in parallel.ordered_map(send, shards, _UPLOADS_AT_ONCE):
                progress.advance(1)
    files.remove(plan_path)
    console.info(f"Uploaded to {target}.")
