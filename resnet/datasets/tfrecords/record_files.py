"""Finds the TFRecord files that a path names, and the split that each belongs to."""

import collections
import re
from collections.abc import Sequence

from resnet.common.base import console, parallel
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets.inventory import ARCHIVES
from resnet.datasets.labels.names import SPLIT_NAMES
from resnet.datasets.labels.values import UNSPLIT
from resnet.images import reading

_NUMBERED = re.compile(r"(?P<stem>.*?)-?\d+-of-(?P<total>\d+)(\.tfrec(ords?)?)?(\.\w+)?")
_RECORD_NAME = re.compile(
    r"(.*(\d-of-\d+|\.(tfrec(ords?)?|records?)(-\d+)?)|(train|validation|test)-\d+)(\.(gz|gzip|zlib))?", re.IGNORECASE
)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])")
_LENGTH_BYTES = 8
REQUESTS_AT_ONCE = 16  # On a bucket, each look at a file is a request.


def looks_like_records(path: str) -> bool:
    name = files.basename(path)
    return _RECORD_NAME.fullmatch(name) is not None and not reading.is_junk(name)


def _starts_like_records(path: str) -> bool:
    """For files of any name: a TFRecord file starts with the length of its first record."""
    if reading.is_image(path) or files.is_dir(path):
        return False
    first_length = int.from_bytes(files.read_bytes(path, _LENGTH_BYTES), "little")
    return 0 < first_length < files.stat(path).size - _LENGTH_BYTES


def _split_of(path: str) -> str:
    """Returns the last split that the file's name mentions, or else the one that its folder is named for."""
    mentioned = _SPLIT_WORD.findall(files.basename(path).lower())
    if mentioned:
        return SPLIT_NAMES[mentioned[-1]]
    folder_name = files.basename(files.dirname(path))
    return SPLIT_NAMES.get(folder_name.lower(), UNSPLIT)


def _find_matching(pattern: str) -> list[str]:
    matches = [pattern] if files.exists(pattern) else files.glob(pattern)
    candidates = [
        path for path in matches if not reading.is_junk(files.basename(path)) and not path.lower().endswith(ARCHIVES)
    ]
    named_as_records = [path for path in candidates if looks_like_records(path)]
    return named_as_records or [path for path in candidates if _starts_like_records(path)]


def find(location: str) -> list[str]:
    """Returns the record files in a folder and its split folders, or those that a glob or a file name gives."""
    if not files.is_dir(location):
        return _find_matching(location)
    split_folders = [files.join(location, name) for name in files.list_dir(location) if name.lower() in SPLIT_NAMES]
    paths = []
    for folder in (location, *split_folders):
        paths += [files.join(folder, name) for name in files.list_dir(folder)]
    return [path for path in paths if looks_like_records(path)]


def _warn_of_gaps(paths: Sequence[str]) -> None:
    counts = collections.Counter[tuple[str, str]]()
    for path in paths:
        if match := _NUMBERED.fullmatch(files.basename(path)):
            counts[match["stem"], match["total"]] += 1
    for (stem, total), count in counts.items():
        if count < int(total):
            console.warning(f"Only {count} of the {int(total)} {stem} shards are there.")


def sizes(paths: Sequence[str]) -> list[int | None]:
    """Returns None for a file that is not there."""
    return list(parallel.ordered_map(files.size_if_there, paths, REQUESTS_AT_ONCE))


def sizes_by_split(paths: Sequence[str]) -> dict[str, dict[str, int]]:
    """Returns the size of each file that has content, by split. Raises UserError if a split has no such file."""
    _warn_of_gaps(paths)
    splits: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for path, size in zip(paths, sizes(paths), strict=True):
        splits[_split_of(path)][path] = size or 0
    for name, size_by_path in splits.items():
        empty = [path for path, size in size_by_path.items() if not size]
        if len(empty) == len(size_by_path):
            raise UserError(
                f"Every {name or 'TFRecord'} shard is empty, {empty[0]} among them. Convert the data again."
            )
        if empty:  # tensorflow/tpu's converter writes 1,024 shards however few the images are.
            console.warning(f"Skipping {len(empty):,} empty shards, {empty[0]} among them.")
        for path in empty:
            del size_by_path[path]
    return dict(splits)
