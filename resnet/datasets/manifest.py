"""manifest.json, which describes a converted data set and, by being written last, says that it is whole."""

import dataclasses

from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
INCOMPLETE = "INCOMPLETE"  # Present while shards are being moved or uploaded into a folder.


@dataclasses.dataclass(frozen=True)
class ShardEntry:
    name: str
    count: int
    bytes: int
    crc32: int


@dataclasses.dataclass(frozen=True)
class SplitEntry:
    count: int
    shards: list[ShardEntry]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`source` is a fingerprint of the images and the options; `skipped` maps each bad image to the reason."""

    class_names: tuple[str, ...]
    splits: dict[str, SplitEntry]
    skipped: dict[str, str]
    source: str

    @property
    def shards(self) -> list[ShardEntry]:
        return [shard for split in self.splits.values() for shard in split.shards]

    def summary(self) -> str:
        counts = ", ".join(f"{split.count:,} {name}" for name, split in self.splits.items())
        skipped = f"; {len(self.skipped):,} bad images skipped" if self.skipped else ""
        return f"{len(self.class_names):,} classes; {counts} images{skipped}"

    def write(self, folder: str) -> None:
        text_files.write_json(files.join(folder, FILE_NAME), FORMAT_VERSION, self)


def read(folder: str) -> Manifest | None:
    return text_files.read_json_if_there(files.join(folder, FILE_NAME), FORMAT_VERSION, Manifest)
