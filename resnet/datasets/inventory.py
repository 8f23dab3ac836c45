"""Every file under a folder, from one walk, and the account of those that are not used."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping

from resnet.common.base import console
from resnet.common.base.errors import some
from resnet.common.storage import files
from resnet.images import reading

ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
_UNREAD_IMAGES = (".jxl", ".svg", ".dcm", ".exr", ".hdr", ".cr3", ".raf", ".orf", ".rw2", ".eps", ".nii", ".nii.gz")
_EXAMPLES = 3


@dataclasses.dataclass(frozen=True)
class Reason:
    """`what` follows a count, in the plural. One that `matters` may mean that data is lost, and is a warning."""

    what: str
    matters: bool = False
    of_files: bool = True


HIDDEN, NO_IMAGE = Reason("hidden or system files"), Reason("files that are not images")
ARCHIVE = Reason("archives, which are not unpacked", matters=True)
UNREAD = Reason("images in a format that is not read", matters=True)
EMPTY_FOLDER = Reason("folders that give no image", of_files=False)


class Account:
    """What was left out, counted by reason, with the first few of each; and `notes` on how the rest was read."""

    def __init__(self) -> None:
        self.counts = collections.Counter[Reason]()
        self.examples: dict[Reason, list[str]] = collections.defaultdict(list)
        self.notes: list[tuple[str, str]] = []

    def leave(self, reason: Reason, names: Iterable[str]) -> None:
        for name in names:
            self.counts[reason] += 1
            if len(self.examples[reason]) < _EXAMPLES:
                self.examples[reason].append(name[:120])

    def _described(self, reason: Reason) -> str:
        count = self.counts[reason]
        return f"{reason.what}: {count:,} ({some(self.examples[reason])}{', ...' * (count > _EXAMPLES)})"

    def lines(self) -> list[tuple[str, str]]:
        return [*self.notes, *(("Left out", self._described(reason)) for reason in self.counts)]

    def warn(self) -> None:
        for reason in (reason for reason in self.counts if reason.matters):
            console.warning(f"Left out {self._described(reason)}.")


def as_text(name: str) -> str:
    """A file's name need not be UTF-8, but a class's must be: other bytes are spelt out, as \\xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _entries(folder: str) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is a folder."""
    if files.is_remote(folder):
        for name in files.list_dir(folder):
            yield name, not reading.is_named_as_image(name) and files.is_dir(files.join(folder, name))
    else:
        with os.scandir(folder) as found:
            yield from sorted((entry.name, entry.is_dir()) for entry in found)


class Tree:
    """Paths are relative to `root`, with forward slashes, in name order."""

    def __init__(self, root: str) -> None:
        self.root, self.images, self.others, self.hidden = root, list[str](), list[str](), list[str]()
        self.folders: dict[str, list[str]] = {}  # For each that has images at any depth: those inside it that have.
        self.direct: dict[str, list[str]] = {}  # For each of those: the images that are in it, and in no folder of it.
        self.empty: list[str] = []
        self._walk("", ())

    def path(self, inner: str) -> str:
        return files.join(self.root, inner) if inner else self.root

    def _walk(self, prefix: str, above: tuple[str, ...]) -> bool:
        """`prefix` is empty or ends with a slash, as all keys do. Returns whether it has an image."""
        folder = self.path(prefix)
        real = folder if files.is_remote(folder) else os.path.realpath(folder)
        inside, direct, empty_before = [], [], len(self.empty)
        for name, is_folder in () if real in above else _entries(folder):  # A link may lead back up.
            path = prefix + name
            if reading.is_junk(name):
                within = (file for _, _, names in os.walk(self.path(path)) for file in names)
                self.hidden += [f"{path}/{file}" for file in within] if is_folder else [path]
            elif is_folder:
                inside += [f"{path}/"] * self._walk(f"{path}/", (*above, real))
            elif reading.is_named_as_image(name) or reading.is_image(self.path(path)):
                direct.append(path)
                self.images.append(path)
            else:
                self.others.append(path)
        if inside or direct or not prefix:
            self.folders[prefix], self.direct[prefix] = inside, direct
        else:
            self.empty[empty_before:] = [prefix]
        return bool(inside or direct)

    def under(self, prefix: str) -> Iterator[str]:
        yield from self.direct[prefix]
        for folder in self.folders[prefix]:
            yield from self.under(folder)

    @functools.cached_property
    def archives(self) -> list[str]:
        return [path for path in self.others if path.lower().endswith(ARCHIVES)]

    def account_for_others(self, account: Account, used: Mapping[str, Reason | None]) -> None:
        """`used` has the files that were read, and those that have a reason of their own."""
        for path in self.others:
            name = path.lower()
            usual = ARCHIVE if name.endswith(ARCHIVES) else UNREAD if name.endswith(_UNREAD_IMAGES) else NO_IMAGE
            if reason := used.get(path, usual):
                account.leave(reason, [path])
        account.leave(HIDDEN, self.hidden)
        read = [path for path, reason in used.items() if reason is None]
        account.leave(EMPTY_FOLDER, (one for one in self.empty if not any(path.startswith(one) for path in read)))
