"""Writes a listing of images as TFRecord shards that tensorflow/tpu's reader accepts."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from resnet.common.base import console, machine, parallel, runtime
from resnet.common.base.errors import UserError
from resnet.common.storage import claim, files
from resnet.datasets.convert import copies
from resnet.datasets.folders import corrections
from resnet.datasets.folders.listing import Listing
from resnet.datasets.labels import tags
from resnet.datasets.splits import splitting
from resnet.datasets.tfrecords import manifest
from resnet.datasets.tfrecords.manifest import Manifest, ShardEntry, SplitEntry
from resnet.images import reading

SHARD_NAME = re.compile(r"(train|validation|test)-\d{5,}-of-\d{5,}")
_SMALLEST_SHARD, _LARGEST_SHARD, _SHARDS_WANTED = 4 * 2**20, 128 * 2**20, 16
_IMAGES_IN_A_TASK, _BYTES_IN_A_TASK = 32, 2**18
_MOST_WARNINGS, _SHARE_OF_BLANKS = 20, 0.05


@dataclasses.dataclass(frozen=True)
class Options:
    """`shrunk_splits` are those to which `max_short_side` applies."""

    seed: int = 0
    max_short_side: int | None = None
    shrunk_splits: tuple[str, ...] = ("train", "validation", "test")
    strict: bool = False
    workers: int | None = None


def fingerprint(listing: Listing, options: Options, times: bool = False) -> str:
    """Changes with any image's name, size, class or split, with the options, and perhaps with a file's time."""
    digest = hashlib.sha256(ascii((options.seed, options.max_short_side, options.shrunk_splits)).encode())
    digest.update(ascii(sorted(listing.groups.items())).encode() if listing.groups else b"")
    digest.update(ascii(sorted(listing.corrections.items())).encode() if listing.corrections else b"")
    for split, images in listing.splits.items():
        for path in sorted(images):
            digest.update(ascii((split, path, images[path], listing.stats[path][: 2 if times else 1])).encode())
    return digest.hexdigest()


def _record(jpeg: reading.Jpeg, path: str, class_name: str, class_id: int) -> bytes:
    example = runtime.tensorflow().train.Example()
    features = example.features.feature
    features["image/encoded"].bytes_list.value.append(jpeg.data)
    texts = {"format": "JPEG", "colorspace": "RGB", "filename": path}
    texts |= {"class/text": class_name, "class/synset": class_name}
    for key, text in texts.items():
        features[f"image/{key}"].bytes_list.value.append(text.encode(errors="backslashreplace"))
    for key, number in {"class/label": class_id + 1, "height": jpeg.height, "width": jpeg.width, "channels": 3}.items():
        features[f"image/{key}"].int64_list.value.append(number)
    return bytes(example.SerializeToString(deterministic=True))


def _crc32(path: str) -> int:
    value = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


class _Conversion:
    def __init__(self, listing: Listing, options: Options, staging: str, progress: console.Progress) -> None:
        self._listing, self._options, self._staging, self._progress = listing, options, staging, progress
        ids = {name: index for index, name in enumerate(listing.class_names)}
        # A record has one number for its label. With tags, that is the number of its set of them.
        sets = sorted({one for images in listing.splits.values() for one in images.values()} - ids.keys())
        self.tag_sets = tuple(tuple(ids[tag] for tag in tags.of(label)) for label in sets)
        self._class_ids = {label: index for index, label in enumerate(sets)} or ids
        self.skipped: dict[str, str] = {}
        self.digests: dict[str, dict[str, int]] = {name: {} for name in listing.splits}
        self.blank: list[str] = []

    def _bytes_of(self, split: str) -> int:
        return sum(self._listing.stats[path].size for path in self._listing.splits[split])

    def _records(self, split: str) -> Iterator[bytes]:
        images, options = self._listing.splits[split], self._options
        limit = options.max_short_side if split in options.shrunk_splits else None

        def encode(path: str) -> tuple[str, tuple[bytes, int, bool] | reading.BadImageError]:
            try:
                jpeg = reading.as_jpeg(data := reading.read(files.join(self._listing.root, path)), limit)
            except reading.BadImageError as error:
                return path, error
            record = _record(jpeg, path, "; ".join(tags.of(images[path])), self._class_ids[images[path]])
            return path, (record, copies.digest(data), jpeg.is_blank)

        paths = splitting.shuffled(images, f"order {options.seed}")
        # Handing a small image to a thread by itself would cost a fifth of its conversion.
        size = max(1, min(_IMAGES_IN_A_TASK, _BYTES_IN_A_TASK * len(paths) // max(self._bytes_of(split), 1)))
        tasks = (paths[start : start + size] for start in range(0, len(paths), size))
        done = parallel.ordered_map(lambda task: list(map(encode, task)), tasks, options.workers or machine.cores())
        for path, result in itertools.chain.from_iterable(done):
            self._progress.advance(1)
            if isinstance(result, tuple):
                record, self.digests[split][path], is_blank = result
                self.blank += [path] * is_blank
                yield record
                continue
            where = files.join(self._listing.root, path)
            if options.strict:
                raise UserError(f"{where}: {result}. Mend or remove it, or leave out --strict to skip it.")
            self.skipped[path] = str(result)
            if len(self.skipped) <= _MOST_WARNINGS:
                console.warning(f"Skipping {where}: {result}.")

    def write_split(self, split: str) -> SplitEntry:
        """Fills one shard after another, since the size of shrunk images is not known beforehand."""
        target = min(max(self._bytes_of(split) // _SHARDS_WANTED, _SMALLEST_SHARD), _LARGEST_SHARD)
        records, counts = self._records(split), list[int]()
        for first in records:
            count = size = 0
            path = os.path.join(self._staging, str(len(counts)))
            with files.as_os_errors(path), runtime.tensorflow().io.TFRecordWriter(path) as writer:
                for record in itertools.chain([first], records):
                    writer.write(record)
                    count, size = count + 1, size + len(record)
                    if size >= target:
                        break
            counts.append(count)
        entries = []
        for index, count in enumerate(counts):
            name = f"{split}-{index:05d}-of-{len(counts):05d}"
            path = os.path.join(self._staging, name)
            os.rename(os.path.join(self._staging, str(index)), path)
            files.sync(path)
            entries.append(ShardEntry(name, count, os.path.getsize(path), _crc32(path)))
        return SplitEntry(sum(counts), entries, copies.identity(self.digests[split], self._listing.splits[split]))

    def warnings(self) -> tuple[str, ...]:
        found, count = copies.warnings(self._listing, self.digests), sum(map(len, self.digests.values()))
        if len(self.blank) > max(_SHARE_OF_BLANKS * count, 2):
            found.append(
                f"{len(self.blank):,} of {count:,} images are one flat colour, {self.blank[0]} among them. "
                "Transparency is shown on white, and 16 bits by their upper 8. --preview shows what the network sees."
            )
        return tuple(found)


@contextlib.contextmanager
def publishing(folder: str, result: Manifest) -> Iterator[None]:
    """Marks a folder as incomplete while its shards change, then removes those of an older set."""
    marker = files.join(folder, manifest.INCOMPLETE)
    files.write_text(marker, "The shards here are being written. If nothing is running, repeat the conversion.\n")
    files.remove(files.join(folder, manifest.FILE_NAME))
    yield
    wanted = {shard.name for shard in result.shards}
    for name in files.list_dir(folder):
        if SHARD_NAME.fullmatch(name) and name not in wanted:
            files.remove(files.join(folder, name))
    result.write(folder)
    files.remove(marker)


def whole_manifest(folder: str) -> Manifest | None:
    """Returns the folder's manifest if every shard that it lists is there, at its size."""
    found = None if files.exists(files.join(folder, manifest.INCOMPLETE)) else manifest.read(folder)
    for shard in found.shards if found else ():
        path = files.join(folder, shard.name)
        if files.size_if_there(path) != shard.bytes:
            return None
    return found


def convert(listing: Listing, folder: str, options: Options) -> Manifest:
    """Converts into a local folder. A set that is already there stays whole until the new one is ready."""
    runtime.tensorflow()
    staging = os.path.join(folder, ".converting")
    files.make_dirs(folder)
    with claim.claimed(folder, f"Another conversion is writing to {folder}."), contextlib.ExitStack() as stack:
        stack.callback(files.remove, staging)
        files.remove(staging)
        files.make_dirs(staging)
        source, root = fingerprint(listing, options), listing.root
        if listing.unpack:
            listing.unpack(unpacked := os.path.join(staging, "unpacked"))
            listing = dataclasses.replace(listing, root=unpacked, unpack=None)
        listing = copies.together(listing)
        listing = copies.in_folds(listing) if listing.rule.folds else listing
        listing = copies.with_splits(listing, corrections.applied(listing)) if listing.corrections else listing
        with console.Progress("Converting", sum(map(len, listing.splits.values())), "images") as progress:
            conversion = _Conversion(listing, options, staging, progress)
            shards = {name: split for name in listing.splits if (split := conversion.write_split(name)).count}
        files.remove(os.path.join(staging, "unpacked"))
        if not shards:
            path, cause = next(iter(conversion.skipped.items()))
            raise UserError(f"None of the {len(conversion.skipped):,} images in {root} could be read. {path}: {cause}.")
        warnings, tag_sets = conversion.warnings(), conversion.tag_sets
        result = Manifest(listing.class_names, shards, conversion.skipped, source, warnings, tag_sets)
        if len(conversion.skipped) > _MOST_WARNINGS:
            console.warning(
                f"{len(conversion.skipped):,} images were skipped; {folder}/{manifest.FILE_NAME} lists them."
            )
        digests = {name: np.fromiter(found.values(), np.uint64) for name, found in conversion.digests.items()}
        with files.replacing(os.path.join(staging, manifest.DIGESTS)) as file:
            file.write(safetensors.numpy.save(digests))
        with publishing(folder, result):
            for name in os.listdir(staging):
                os.replace(os.path.join(staging, name), os.path.join(folder, name))
        return result
