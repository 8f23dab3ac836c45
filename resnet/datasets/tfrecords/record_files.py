"""Finds the TFRecord files that a path names, and the split that each belongs to."""

import collections
import re
from collections.abc import Sequence

from resnet.common.base import console, parallel
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets.inventory import ARCHIVES
from resnet.datasets.splits.splitting import SPLIT_NAMES
from resnet.images import reading

_NUMBERED = re.compile(r"(.*?)-?\d+-of-(\d+)(\.tfrec(ords?)?)?(\.\w+)?")
_RECORD_NAME = re.compile(
    r"(.*(\d-of-\d+|\.(tfrec(ords?)?|records?)(-\d+)?)|(train|validation|test)-\d+)(\.(gz|gzip|zlib))?", re.IGNORECASE
)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])")
UNSPLIT = ""
REQUESTS_AT_ONCE = 16  # On a bucket, each look at a file is a request.


def looks_like_records(path: str) -> bool:
    name = files.basename(path)
    return _RECORD_NAME.fullmatch(name) is not None and not reading.is_junk(name)


def _starts_like_records(path: str) -> bool:
    """For files of any name: a TFRecord file starts with the length of its first record."""
    if reading.is_image(path) or files.is_dir(path):
        return False
    return 0 < int.from_bytes(files.read_bytes(path, 8), "little") < files.stat(path).size - 8


def _split_of(path: str) -> str:
    words = _SPLIT_WORD.findall(files.basename(path).lower())
    return SPLIT_NAMES.get(words[-1] if words else files.basename(files.dirname(path)).lower(), UNSPLIT)


def find(location: str) -> list[str]:
    """Returns the record files in a folder and its split folders, or those that a glob or a file name gives."""
    if not files.is_dir(location):
        matches = [location] if files.exists(location) else files.glob(location)
        visible = [
            path for path in matches if not (reading.is_junk(files.basename(path)) or path.lower().endswith(ARCHIVES))
        ]
        return list(filter(looks_like_records, visible)) or list(filter(_starts_like_records, visible))
    inner = [files.join(location, name) for name in files.list_dir(location) if name.lower() in SPLIT_NAMES]
    paths = (files.join(folder, name) for folder in (location, *inner) for name in files.list_dir(folder))
    return [path for path in paths if looks_like_records(path)]


def _warn_of_gaps(paths: Sequence[str]) -> None:
    matches = (_NUMBERED.fullmatch(files.basename(path)) for path in paths)
    for (stem, total), count in collections.Counter(match.group(1, 2) for match in matches if match).items():
        if count < int(total):
            console.warning(f"Only {count} of the {int(total)} {stem} shards are there.")


def sizes(paths: Sequence[str]) -> list[int | None]:
    return list(parallel.ordered_map(files.size_if_there, paths, REQUESTS_AT_ONCE))


def by_split(paths: Sequence[str]) -> dict[str, dict[str, int]]:
    """Returns the size of each file that has content, by split."""
    _warn_of_gaps(paths)
    splits: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for path, size in zip(paths, sizes(paths), strict=True):
        splits[_split_of(path)][path] = size or 0
    for name, found in splits.items():
        empty = [path for path, size in found.items() if not size]
        if len(empty) == len(found):
            raise UserError(
                f"Every {name or 'TFRecord'} shard is empty, {empty[0]} among them. Convert the data again."
            )
        if empty:  # tensorflow/tpu's converter writes 1,024 shards however few the images are.
            console.warning(f"Skipping {len(empty):,} empty shards, {empty[0]} among them.")
        splits[name] = {path: size for path, size in found.items() if size}
    return dict(splits)
