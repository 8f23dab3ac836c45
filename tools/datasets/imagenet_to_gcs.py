"""Converts labelled images to TFRecords, and can upload them.

  python tools/datasets/imagenet_to_gcs.py --raw_data_dir=photos --local_scratch_dir=records

The images may be in any layout that the trainer's --data_dir takes: see docs/data.md.
"""

import dataclasses
import os
import sys
from collections.abc import Collection, Sequence
from typing import Any

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError, run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, setting
from resnet.common.storage import files
from resnet.datasets.convert import conversion, upload
from resnet.datasets.folders.listing import list_images
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits.splitting import SplitRule
from resnet.datasets.tables.label_files import NO_FILE
from resnet.datasets.tfrecords import manifest
from resnet.settings import params


def _trainers(name: str) -> Any:
    field = params.SCHEMA.fields[name]
    return dataclasses.field(default=field.default, metadata={"rules": field.rules})


@dataclasses.dataclass(frozen=True)
class Flags(Group):
    raw_data_dir: str = setting("", "The folder of images.")
    local_scratch_dir: str = setting("", "The local folder that gets the shards and manifest.json.")
    gcs_output_path: str = setting("", "Where to upload them, as gs://BUCKET/FOLDER.")
    gcs_upload: bool | None = setting(None, "Upload the shards.", auto="true if gcs_output_path is given")
    project: str = setting("", "Has no effect: a bucket's name is enough to find it.")
    data_layout: str = _trainers("data_layout")
    labels_csv: str = _trainers("labels_csv")
    file_column: str = _trainers("file_column")
    label_column: str = _trainers("label_column")
    label_list: str = _trainers("label_list")
    class_depth: int = _trainers("class_depth")
    allow_odd_classes: bool = _trainers("allow_odd_classes")
    split_version: int = _trainers("split_version")
    multi_label: bool = _trainers("multi_label")
    tag_separator: str = _trainers("tag_separator")
    group_column: str = _trainers("group_column")
    validation_split: float = setting(0.1, "The share held out, if no split is there.", at_least=0, below=1)
    test_split: float = setting(0.1, "The share of an unsplit folder held out for test.", at_least=0, below=1)
    seed: int = setting(0, "Decides the split and the order. The same seed gives the same bytes.", at_least=0)
    max_short_side: int | None = setting(None, "Shrink images whose short side is longer.", at_least=8)
    strict: bool = setting(False, "Stop at a bad image instead of skipping it.")
    overwrite: bool = setting(False, "Convert anew, and replace a data set that is already there.")
    num_workers: int | None = setting(None, "Images converted at once.", auto="the core count", at_least=1)
    verbose: bool = setting(False, "Show TensorFlow's own messages.")


SCHEMA = Schema(Flags)


def _check(flags: Flags) -> None:
    for name in ("raw_data_dir", "local_scratch_dir"):
        if not getattr(flags, name):
            raise UserError(f"--{name} is required. See --help.")
    if files.is_remote(flags.local_scratch_dir):
        raise UserError("--local_scratch_dir must be a local folder. Give the bucket as --gcs_output_path.")
    if flags.gcs_upload and not flags.gcs_output_path:
        raise UserError("--gcs_upload needs --gcs_output_path.")
    if flags.gcs_upload is False and flags.gcs_output_path:
        console.notice("--gcs_output_path has no effect with --nogcs_upload.")
    if flags.project:
        console.notice("--project has no effect: a bucket's name is enough to find it.")


def _already_converted(folder: str, source: str, flags: Flags) -> manifest.Manifest | None:
    names = files.list_dir(folder)
    if flags.overwrite or manifest.INCOMPLETE in names:
        return None
    found = manifest.read(folder)
    if found is not None and found.source == source:
        return None if flags.strict and found.skipped else conversion.whole_manifest(folder)
    if found is not None or any(map(conversion.SHARD_NAME.fullmatch, names)):
        raise UserError(f"{folder} holds another data set. Choose another folder, or pass --overwrite.")
    return None


def _convert(flags: Flags, given: Collection[str]) -> None:
    rule = SplitRule(flags.validation_split, flags.test_split, flags.seed)
    hints = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Hints)}
    for name in ("labels_csv", "label_list"):  # Else it is looked for in raw_data_dir.
        hints[name] = path if hints[name] and files.exists(path := files.absolute(hints[name])) else hints[name]
    listing = list_images(files.absolute(flags.raw_data_dir), rule, Hints(**hints))
    console.titled(listing.account.lines())
    if flags.strict and listing.account.counts[NO_FILE]:
        raise UserError(f"{listing.account.examples[NO_FILE][0]}: no such image. Leave out --strict to skip the row.")
    for name in (name for name in listing.unused_settings if name in given):
        console.notice(f"--{name} has no effect{': the images come split' if 'split' in name else ' on this data'}.")
    options = conversion.Options(flags.seed, flags.max_short_side, strict=flags.strict, workers=flags.num_workers)
    folder, source = files.absolute(flags.local_scratch_dir), conversion.fingerprint(listing, options)
    uploads = bool(flags.gcs_output_path) and flags.gcs_upload is not False
    files.require_writable(folder, "--local_scratch_dir")
    if uploads:
        upload.check_target(flags.gcs_output_path, flags.overwrite, source)
    if result := _already_converted(folder, source, flags):
        console.info(f"{folder} already holds images of these names and sizes (--overwrite converts them again).")
    else:
        result = conversion.convert(listing, folder, options)
    for text in result.warnings:
        console.warning(text)
    console.info(f"{folder}: {result.summary()}.")
    if uploads:
        upload.upload(folder, result, flags.gcs_output_path)


def run(arguments: Sequence[str]) -> None:
    uses = command_line.read(arguments, __doc__, SCHEMA)
    flags = SCHEMA.build(SCHEMA.parse({name: texts[-1] for name, texts in uses.items()}))
    _check(flags)
    with runtime.as_a_command(flags.verbose):
        _convert(flags, uses)


def main() -> None:
    run_command(lambda: run(sys.argv[1:]))


if __name__ == "__main__":
    main()
