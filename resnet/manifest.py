"""manifest.json, which describes a converted data set and, by being written last, says that it is whole."""

import dataclasses
from typing import Any

from resnet.common import files, text_files
from resnet.common.errors import UserError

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
class Manifest:
    """`source` is a fingerprint of the images and the options; `skipped` maps each bad image to the reason."""

    class_names: tuple[str, ...]
    shards: dict[str, list[ShardEntry]]
    skipped: dict[str, str]
    source: str

    def count(self, split: str) -> int:
        return sum(shard.count for shard in self.shards[split])

    def summary(self) -> str:
        counts = ", ".join(f"{self.count(split):,} {split}" for split in self.shards)
        skipped = f"; {len(self.skipped):,} bad images skipped" if self.skipped else ""
        return f"{len(self.class_names):,} classes; {counts} images{skipped}"

    def write(self, folder: str) -> None:
        splits = {
            split: {"count": self.count(split), "shards": [dataclasses.asdict(shard) for shard in shards]}
            for split, shards in self.shards.items()
        }
        content = {"class_names": self.class_names, "splits": splits, "skipped": self.skipped, "source": self.source}
        text_files.write_json(files.join(folder, FILE_NAME), FORMAT_VERSION, content)


def _parse(content: dict[str, Any]) -> Manifest:
    shards = {split: [ShardEntry(**shard) for shard in entry["shards"]] for split, entry in content["splits"].items()}
    return Manifest(tuple(map(str, content["class_names"])), shards, dict(content["skipped"]), content["source"])


def read(folder: str) -> Manifest | None:
    path = files.join(folder, FILE_NAME)
    if not files.exists(path):
        return None
    try:
        return _parse(text_files.read_json(path, FORMAT_VERSION))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Convert the images again, or delete it.") from None
